"""Asks the operating system about child processes, memory, cores and GPUs."""
