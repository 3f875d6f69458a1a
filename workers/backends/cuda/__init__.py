"""The GPU back end: Triton and cuBLAS. Under Triton's interpreter it runs on CPU tensors."""
