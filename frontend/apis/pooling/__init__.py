"""The pooling APIs: OpenAI's embeddings, and the reranking and scoring of Cohere, TEI and vLLM."""
