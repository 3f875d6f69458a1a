"""Replaces processes that die or hang, and resumes their requests."""
