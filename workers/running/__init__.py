"""Runners turn a step into a batch, and the back end's outputs into a result."""
