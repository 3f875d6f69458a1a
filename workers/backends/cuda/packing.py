"""Lays a quantized matrix out for the Triton kernels, with exactly the file's values.

    weight = scale * sub-scale * (number - zero) - minimum * sub-minimum

GGUF interleaves these in blocks of odd sizes, which a GPU would have to read byte by byte. Here
each output's row holds them one kind after another:

    low bits     of every number: 2, 4 or 8
    high bits    the other 1 or 2, for numbers of 3, 5 or 6 bits
    scales       float16 [scale, minimum][spans]
    sub-scales   int8 [scale, minimum][groups], only if a span is longer than a group

Within each run of RUN inputs, the first ones fill the lowest bits of the run's bytes, the next ones
the bits above those, and so on. So a kernel unpacks a run with one broadcast shift.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from camshaft.workers.weights.gguf_blocks import EVERY_BYTE, READERS, Array
from camshaft.workers.weights.matrices import Quantized

RUN = 64
_ROW_ALIGNMENT = 16  # bytes
_BYTES_AT_ONCE = 1 << 20


class Packing(NamedTuple):
    bits: int = 0  # 0: the matrix is floats, and the rest means nothing
    zero: int = 0
    group: int = 32  # the inputs that share a sub-scale
    span: int = 32  # and a scale
    has_minimum: bool = False


PACKINGS = {
    "Q8_0": Packing(8, zero=128),
    "Q4_0": Packing(4, zero=8),
    "Q4_1": Packing(4, has_minimum=True),
    "Q5_0": Packing(5, zero=16),
    "Q5_1": Packing(5, has_minimum=True),
    "Q2_K": Packing(2, group=16, span=256, has_minimum=True),
    "Q3_K": Packing(3, zero=4, group=16, span=256),
    "Q4_K": Packing(4, span=256, has_minimum=True),
    "Q5_K": Packing(5, span=256, has_minimum=True),
    "Q6_K": Packing(6, zero=32, group=16, span=256),
}


def padded_inputs(matrix: Quantized) -> int:
    inputs: int = matrix.blocks.shape[1] * matrix.block_size
    return inputs + -inputs % RUN


def pack(matrix: Quantized) -> NDArray[np.uint8]:
    """[outputs, bytes]"""
    missing_blocks = padded_inputs(matrix) // matrix.block_size - matrix.blocks.shape[1]
    at_once = max(_BYTES_AT_ONCE // matrix.blocks[0].size, 1)
    parts = (matrix.blocks[first : first + at_once] for first in range(0, len(matrix), at_once))
    padding = (0, 0), (0, missing_blocks), (0, 0)  # a block of zeros has a scale of zero
    return np.concatenate([_pack_rows(matrix.type_name, np.pad(part, padding)) for part in parts])


def _pack_rows(type_name: str, blocks: NDArray[np.uint8]) -> NDArray[np.uint8]:
    bits = PACKINGS[type_name].bits
    quads, scales, sub_scales = READERS[type_name](blocks)
    quads = np.moveaxis(quads, 0, -1).reshape(len(blocks), -1, RUN // 4)
    if bits == 8:
        quads = quads ^ np.uint32(128 * EVERY_BYTE)  # from signed
    low = 1 << bits.bit_length() - 1
    kinds = [
        _pack_bits(quads, low),
        *([_pack_bits(quads >> low, bits - low)] if bits > low else []),
    ]
    kinds += [*scales, *(np.moveaxis(each, 0, -1) for each in sub_scales)]
    rows = np.hstack([np.ascontiguousarray(k).reshape(len(k), -1).view(np.uint8) for k in kinds])
    return np.pad(rows, [(0, 0), (0, -rows.shape[1] % _ROW_ALIGNMENT)])


def _pack_bits(quads: Array, width: int) -> Array:
    """The lowest `width` bits of each number. A word of `quads` holds four numbers."""
    fields = np.split(quads & np.uint32(((1 << width) - 1) * EVERY_BYTE), 8 // width, axis=-1)
    packed: Array = np.bitwise_or.reduce([each << n * width for n, each in enumerate(fields)])
    return packed
