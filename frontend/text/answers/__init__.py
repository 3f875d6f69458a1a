"""Parses an answer's thought (its reasoning) and tool calls, however the stream is chunked."""
