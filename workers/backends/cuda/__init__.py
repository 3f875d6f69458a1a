"""The GPU back end, built on Triton and cuBLAS. docs/cuda_backend.md is the guide to it.

Under Triton's interpreter it runs on CPU tensors.
"""
