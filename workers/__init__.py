"""The worker process: weights, the KV cache, the slot tables and sampling."""
