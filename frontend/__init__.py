"""The frontend, in the user's process: text, validation, and the interfaces that people use."""
