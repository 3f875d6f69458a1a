"""Reads an answer's thoughts and tool calls as it streams, alike however its text is cut."""
