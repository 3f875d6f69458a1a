"""From a conversation to the text of a prompt, with the model's chat template."""
