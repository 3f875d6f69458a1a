"""GGUF models. Their metadata is translated into the files of a Hugging Face folder, so that the
rest of the frontend reads both formats alike.
"""
