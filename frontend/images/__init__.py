"""Finds the images in a prompt, reads them, and cuts them into a vision tower's pictures."""
