"""The numba kernels, and the threads that run them."""
