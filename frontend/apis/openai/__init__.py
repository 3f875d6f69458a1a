"""OpenAI's request and response formats, for the HTTP server and for batch files alike."""
