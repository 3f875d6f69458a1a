"""Keeps account of KV blocks and slots by number. The memory itself is the workers'."""
