"""Converts between text and tokens: chat templates, stop strings, thoughts and tool calls."""
