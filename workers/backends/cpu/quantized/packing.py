"""Chooses the `Layout` that holds a quantization scheme without loss, and writes strips in it."""

from functools import cache

import numpy as np
from numpy.typing import NDArray

from camshaft.protocol.quantization import Scheme
from camshaft.workers.backends.cpu.codegen.host import LANES
from camshaft.workers.backends.cpu.quantized.layout import (
    BLOCK,
    QUADS_IN_BLOCK,
    ZERO_OF_BYTES,
    Layout,
)
from camshaft.workers.weights.matrices import EVERY_BYTE, Array, Quantized

# If the sizes of a quantization group's values add up to no more than this, its sums fit in 16
# bits: see `dot.PairwiseDot`.
_LARGEST_NARROW_SUM = 512


@cache
def layout_for(scheme: Scheme) -> Layout:
    group_size = min(scheme.group_size, BLOCK)
    layout = Layout(
        bits=scheme.bits,
        group_size=group_size,
        inputs_per_scale=scheme.inputs_per_scale,
        has_offset=scheme.has_offset,
        scales_offset=scheme.scales_offset,
        scale_type=scheme.scale_type,
        has_float8_codes=scheme.has_float8_codes,
        has_float8_sub_scales=scheme.has_float8_sub_scales,
        has_sub_scales=scheme.super_group_size is not None,
    )
    if scheme.has_float8_codes:
        return layout
    largest_narrow = _LARGEST_NARROW_SUM // group_size
    lowest = min(scheme.values)
    highest = max(scheme.values)
    is_full_range = highest - lowest >= 2 * largest_narrow
    assert not is_full_range or scheme.codebook or scheme.zero_point == 128  # or they'd be misread
    zero = ZERO_OF_BYTES if is_full_range else -lowest
    shift = 0
    if scheme.has_offset and not is_full_range and highest > largest_narrow:
        zero = shift = largest_narrow  # this centres the values
    return layout._replace(
        zero_point=zero,
        offset_shift=shift,
        codebook=tuple(value + zero for value in scheme.codebook),
        is_full_range=is_full_range,
    )


def write_strips(matrix: Quantized, rows: NDArray[np.int64], strips: NDArray[np.uint8]) -> None:
    """Fill `strips` from the matrix. `rows[strip, lane]` is one of its rows, or -1 for padding."""
    layout = layout_for(matrix.scheme)
    at_once = max(matrix.rows_at_once // LANES, 1)
    for first in range(0, len(rows), at_once):
        chosen = rows[first : first + at_once]
        target = strips[first : first + at_once]
        records = matrix.records[chosen]
        records[chosen < 0] = 0
        fields = matrix.decode(records.swapaxes(1, 2))  # from [strips, records, LANES, bytes]

        end = _write(target, 0, np.stack(fields.factors, axis=2))
        if fields.sub_factors:  # from [quantization groups, factors, strips, records, LANES]
            _write(target, end, np.stack(fields.sub_factors, axis=1).transpose(2, 3, 0, 1, 4))
        codes = _pack_codes(layout, fields.codes).transpose(2, 3, 0, 1, 4)
        _write(target, target.shape[1] - codes[0].nbytes, codes)


def _pack_codes(layout: Layout, quads: Array) -> Array:
    """Pack codes of [quads, ...] into bit fields, as [runs of BLOCK inputs, bits, ...]."""
    runs = quads.reshape(-1, QUADS_IN_BLOCK, *quads.shape[1:])
    if layout.bits == 8:
        is_signed = layout.is_full_range and not layout.zero_point
        return runs ^ np.uint32(128 * EVERY_BYTE) if is_signed else runs
    vectors = np.zeros((len(runs), layout.bits, *quads.shape[1:]), np.uint32)
    for field in layout.bit_fields:
        bits = runs >> field.lowest_bit & np.uint32(((1 << field.width) - 1) * EVERY_BYTE)
        for quad in range(QUADS_IN_BLOCK):
            vector, shift = field.place_of(quad)
            vectors[:, vector] |= bits[:, quad] << shift
    return vectors


def _write(strips: NDArray[np.uint8], start: int, values: Array) -> int:
    """Put `values[n]` into strip n from byte `start` on, and return where it ends."""
    end = start + values.nbytes // len(values)
    strips[:, start:end].view(values.dtype).reshape(values.shape)[:] = values
    return end
