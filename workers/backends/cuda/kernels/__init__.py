"""The Triton kernels.

In float32, a dot product is three TF32 products on the tensor cores, which is nearly as exact.
Triton's exact form spills thousands of registers. For 16-bit types the choice means nothing.
"""
