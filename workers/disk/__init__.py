"""A worker's side of the disk cache: its files, and the thread that reads and writes them."""
