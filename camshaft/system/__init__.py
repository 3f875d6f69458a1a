"""All that asks the operating system: child processes, memory, cores and GPUs."""
