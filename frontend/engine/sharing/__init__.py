"""How several models share a device: its time (`arbiter`, `turns`) and its memory (the rest)."""
