"""What the public classes `LLM` and `AsyncLLM` share."""
