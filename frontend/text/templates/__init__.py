"""Turns a conversation into the text of a prompt, with the model's chat template."""
