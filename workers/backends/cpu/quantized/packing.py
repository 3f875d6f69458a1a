"""Writes strips, as `layout` describes them, from rows of GGUF blocks."""

import numpy as np
from numpy.typing import NDArray

from camshaft.workers.backends.cpu.codegen.host import LANES
from camshaft.workers.backends.cpu.quantized.gguf_types import LAYOUTS
from camshaft.workers.backends.cpu.quantized.layout import QUADS_IN_BLOCK, Layout
from camshaft.workers.weights.gguf_blocks import EVERY_BYTE, READERS, Array

_BYTES_AT_ONCE = 1 << 20  # enough to hide the cost of numpy's calls, and few enough to stay cached


def write_strips(
    type_name: str, raw: NDArray[np.uint8], rows: NDArray[np.int64], strips: NDArray[np.uint8]
) -> None:
    """`raw` is [outputs, GGUF blocks, bytes], and `rows[strip, lane]` is an output or -1."""
    layout, read = LAYOUTS[type_name], READERS[type_name]
    at_once = max(_BYTES_AT_ONCE // (LANES * raw[0].size), 1)
    for first in range(0, len(rows), at_once):
        chosen, target = rows[first : first + at_once], strips[first : first + at_once]
        part = raw[chosen]
        part[chosen < 0] = 0  # which makes its scales zero
        quads, scales, sub_scales = read(part.swapaxes(1, 2))  # [strips, GGUF blocks, LANES, bytes]

        end = _write(target, 0, np.stack(scales, axis=2))
        if sub_scales:  # from [groups, factors, strips, GGUF blocks, LANES]
            _write(target, end, np.stack(sub_scales, axis=1).transpose(2, 3, 0, 1, 4))
        numbers = _join_bit_fields(layout, quads).transpose(2, 3, 0, 1, 4)
        _write(target, target.shape[1] - numbers[0].nbytes, numbers)


def _join_bit_fields(layout: Layout, quads: Array) -> Array:
    """From [quads, ...] to [blocks, bits, ...]."""
    by_block = quads.reshape(-1, QUADS_IN_BLOCK, *quads.shape[1:])
    if layout.bits == 8:
        return by_block ^ np.uint32(layout.zero * EVERY_BYTE)  # from signed, if it has a zero
    vectors = np.zeros((len(by_block), layout.bits, *quads.shape[1:]), np.uint32)
    for field in layout.bit_fields:
        bits = by_block >> field.lowest_bit & np.uint32(((1 << field.width) - 1) * EVERY_BYTE)
        for quad in range(QUADS_IN_BLOCK):
            vector, shift = field.place_of(quad)
            vectors[:, vector] |= bits[:, quad] << shift
    return vectors


def _write(strips: NDArray[np.uint8], start: int, values: Array) -> int:
    """Put `values[n]` into strip n, and return where it ends."""
    end = start + values.nbytes // len(values)
    strips[:, start:end].view(values.dtype).reshape(values.shape)[:] = values
    return end
