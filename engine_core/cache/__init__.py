"""Tracks KV blocks, recurrent states and slots by number. The workers own the memory itself."""
