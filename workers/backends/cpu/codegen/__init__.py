"""What the kernels are built from: LLVM vectors, the matrix tile, and the compile cache."""
