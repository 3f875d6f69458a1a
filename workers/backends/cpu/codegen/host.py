"""The sizes that kernels take from the CPU that they are compiled for."""

import numba
from llvmlite import binding

# NUMBA_CPU_NAME and NUMBA_CPU_FEATURES select an older instruction set, for testing.
FEATURES: str = numba.config.CPU_FEATURES or binding.get_host_cpu_features().flatten()
_HAS_AVX512 = "+avx512f" in FEATURES.split(",")
VECTOR_IS_ONE_REGISTER = _HAS_AVX512 or "+avx2" in FEATURES.split(",")
# AVX-512's bfloat16 dot product doubles the rate of multiplication on AMD. It is unmeasured on
# Intel, so it is used only where SSE4a is there too, which only AMD has.
MULTIPLIES_BFLOAT16 = {"+avx512bf16", "+sse4a"} <= set(FEATURES.split(","))

# A tile is TILE_ROWS by two vectors, and must stay in registers with three vectors of operands:
# 27 of AVX-512's 32 registers, 15 of AVX2's 16, and 29 of NEON's 32 (two to a vector).
LANES = 16 if _HAS_AVX512 else 8
TILE_ROWS = 12 if _HAS_AVX512 else 6
TILE_WIDTH = 2 * LANES
# A turn of a tile's loop reads this many rows of its right side, which may lie far apart. A core
# reads memory about a quarter faster from four places at once than from one.
STREAMS = 4  # the tuples of places to prefetch, in linear.py and attention.py, are this long


def padded(width: int) -> int:
    """Rows are padded to whole tiles, so that no kernel needs a loop for leftover columns."""
    return -(-width // TILE_WIDTH) * TILE_WIDTH
