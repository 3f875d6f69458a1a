"""Finds a model's files, and reads what the frontend and the workers need from them."""
