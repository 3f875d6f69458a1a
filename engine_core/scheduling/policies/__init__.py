"""The decisions that the planner hands off, a file for each."""
