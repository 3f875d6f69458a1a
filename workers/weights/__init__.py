"""Reads tensors from a model's files."""
