"""Lays a quantized matrix out for the Triton kernels, with exactly the checkpoint's values.

`protocol/quantization.py` explains the terms. Files interleave them in records of odd sizes, which
a GPU would have to read byte by byte. Here each output's row holds one kind after another:

    low bits      of every code: 2, 4 or 8
    high bits     the other 1 or 2, for codes of 3, 5 or 6 bits
    factors       all scales, and then any offsets
    sub-factors   bytes, only with super-groups: all sub-scales, and then any sub-offsets

Codes fill 32-bit words in their order: the first four take the lowest bits of a word's four bytes,
the next four the bits above those, and so on. A kernel reads a *run* of RUN inputs at a time.
"""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from camshaft.protocol.quantization import Scheme
from camshaft.workers.weights.matrices import EVERY_BYTE, Array, Fields, Quantized

RUN = 64
_ROW_ALIGNMENT = 16  # bytes


def padded_inputs(matrix: Quantized) -> int:
    return matrix.stored_inputs + -matrix.stored_inputs % RUN


def pack(matrix: Quantized) -> NDArray[np.uint8]:
    """Return the matrix as [outputs, bytes], with its rows padded to whole runs."""
    scheme = matrix.scheme
    missing_records = (padded_inputs(matrix) - matrix.stored_inputs) // scheme.inputs_per_scale
    packed = []
    for first in range(0, len(matrix), matrix.rows_at_once):
        records = matrix.records[first : first + matrix.rows_at_once]
        records = np.pad(records, [(0, 0), (0, missing_records), (0, 0)])
        packed.append(_pack_rows(matrix.decode(records), scheme.bits))
    return np.concatenate(packed)


def unpack(rows: Tensor, scheme: Scheme, inputs: int) -> Tensor:
    """Dequantize packed rows with plain torch, to [outputs, inputs] in float32."""
    kinds = 1 + scheme.has_offset
    low_bits = 1 << scheme.bits.bit_length() - 1
    sizes = [
        inputs * low_bits // 8,
        inputs * (scheme.bits - low_bits) // 8,
        scheme.scale_bytes * kinds * inputs // scheme.inputs_per_scale,
        kinds * inputs // scheme.group_size if scheme.super_group_size else 0,
    ]
    low, high, factors, sub_factors = rows[:, : sum(sizes)].split_with_sizes(sizes, dim=1)
    codes = _unpack_bits(low, low_bits)
    if scheme.bits > low_bits:
        codes |= _unpack_bits(high, scheme.bits - low_bits) << low_bits
    scale_type = getattr(torch, scheme.scale_type)
    factors = factors.contiguous().view(scale_type).float().view(len(rows), kinds, -1, 1)
    if scheme.super_group_size:
        sub_type = torch.float8_e4m3fn if scheme.has_float8_sub_scales else torch.int8
        factors = factors * sub_factors.view(sub_type).float().reshape(*factors.shape[:3], -1)
    scales, *offsets = factors.view(len(rows), kinds, -1, 1).unbind(1)
    if scheme.has_float8_codes:
        values = codes.view(torch.float8_e4m3fn).float()
    elif scheme.codebook:
        values = scales.new_tensor(scheme.codebook)[codes.long()]
    else:
        values = codes.float() - scheme.zero_point
    weights = values.view(len(rows), -1, scheme.group_size) * scales
    if offsets:
        weights -= offsets[0] * scales if scheme.scales_offset else offsets[0]
    return weights.flatten(1)


def _unpack_bits(packed: Tensor, width: int) -> Tensor:
    words = packed.reshape(len(packed), -1, 4)
    fields = [words >> shift & (1 << width) - 1 for shift in range(0, 8, width)]
    return torch.cat(fields, dim=2).flatten(1)


def _pack_rows(fields: Fields, bits: int) -> NDArray[np.uint8]:
    count = fields.codes.shape[1]
    codes = np.moveaxis(fields.codes, 0, -1).reshape(count, -1, RUN // 4)
    low_bits = 1 << bits.bit_length() - 1
    sections = [_pack_bits(codes, low_bits)]
    if bits > low_bits:
        sections.append(_pack_bits(codes >> low_bits, bits - low_bits))
    sections += fields.factors
    sections += [np.moveaxis(each, 0, -1) for each in fields.sub_factors]
    as_bytes = [np.ascontiguousarray(each).reshape(count, -1).view(np.uint8) for each in sections]
    rows = np.hstack(as_bytes)
    return np.pad(rows, [(0, 0), (0, -rows.shape[1] % _ROW_ALIGNMENT)])


def _pack_bits(codes: Array, width: int) -> Array:
    """Pack the lowest `width` bits of each code. `codes` is [..., RUN / 4], four to a word."""
    bits = codes & np.uint32(((1 << width) - 1) * EVERY_BYTE)
    shifted = [bits[..., n :: 8 // width] << n * width for n in range(8 // width)]
    packed: Array = np.bitwise_or.reduce(shifted)
    return packed
