"""Between text and tokens: tokenizing, chat templates, stop strings, thoughts and tool calls."""
