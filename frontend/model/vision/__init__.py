"""Finds a model's vision tower, and describes it and how it wants its images."""
