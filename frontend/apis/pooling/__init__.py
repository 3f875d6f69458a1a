"""The routes that pool: embeddings in OpenAI's shape, and reranking in Cohere's and vLLM's."""
