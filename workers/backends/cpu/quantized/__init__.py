"""Quantized matrices, which stay packed in memory and are multiplied with byte dot products.

`layout` says how the bits lie, and `packing` chooses a layout for each quantization scheme and
writes it. The other files write LLVM IR for one layout, and `kernels` compiles that.
"""
