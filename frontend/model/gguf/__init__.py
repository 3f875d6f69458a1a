"""Translates a GGUF model's metadata into a Hugging Face folder, so both formats read alike."""
