"""Quantized matrices, which stay packed in memory and are multiplied with byte dot products.

`layout` says how the bits lie, `gguf_types` reads each GGUF type into such a layout, and `packing`
writes it. The other files write LLVM IR for one layout, and `kernels` compiles that.
"""
