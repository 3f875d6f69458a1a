"""Reads a model's tensors. Each file format has its own `Checkpoint`."""
