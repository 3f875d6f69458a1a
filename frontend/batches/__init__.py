"""Runs a file of requests in OpenAI's batch format, and resumes it after an interruption."""
