"""Keeps account of KV blocks, states and slots by number. The memory itself is the workers'."""
