"""Quantized matrices, which stay packed in memory and are multiplied with byte dot products.

`layout` says how the bits lie, `gguf_types` has such a layout for each GGUF type, and `packing`
writes it. The other files write LLVM IR for one layout, and `kernels` compiles that.
"""
