"""Reads the blocks of each quantized GGUF type into its numbers and scales, without loss.

`raw` is [..., the bytes of a GGUF block]. The fields come out with the place in the block as their
first axis, so that numpy works on long runs. Numbers are read a quad at a time, as 32-bit words.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

EVERY_BYTE = 0x01010101


class Fields(NamedTuple):
    quads: Array  # uint32 [quads, ...]
    scales: list[Array]  # the scale and perhaps the minimum: 16 bits each, [...]
    sub_scales: tuple[Array, ...] = ()  # likewise: 8 bits each, [groups, ...]


def _field(raw: Array, start: int, end: int, dtype: type = np.uint32) -> Array:
    return np.ascontiguousarray(np.moveaxis(raw[..., start:end].view(dtype), -1, 0))


def _half(raw: Array, start: int) -> Array:
    return _field(raw, start, start + 2, np.uint16)[0]  # type: ignore[no-any-return]


def _spread(packed: Array, width: int, run: int) -> Array:
    """Each `run` of entries gives its bytes' lowest `width` bits, then the next `width`, ..."""
    mask = packed.dtype.type(((1 << width) - 1) * (EVERY_BYTE if packed.itemsize == 4 else 1))
    runs = packed.reshape(len(packed) // run, 1, -1)
    shifts = np.arange(0, 8, width, dtype=packed.dtype)[:, None]
    return ((runs >> shifts) & mask).reshape(-1, *packed.shape[1:])  # type: ignore[no-any-return]


def _fifth_bits(raw: Array, start: int) -> Array:
    """Q5_0 and Q5_1 keep them in one word, in order. The product moves bit n to byte n."""
    nibbles = _spread(_field(raw, start, start + 4, np.uint8), 4, 1).astype(np.uint32)
    return (nibbles * np.uint32(0x00204081) & np.uint32(EVERY_BYTE)) << 4


def _nibbles(raw: Array, start: int) -> Array:
    """Of the rest of a block that holds runs of 32 numbers, the first 16 in the low halves."""
    return _spread(_field(raw, start, raw.shape[-1]), 4, 4)


def _q4_0(raw: Array) -> Fields:
    return Fields(_nibbles(raw, 2), [_half(raw, 0)])


def _q4_1(raw: Array) -> Fields:
    return Fields(_nibbles(raw, 4), [_half(raw, 0), _half(raw, 2) ^ 0x8000])  # it adds its minimum


def _q5_0(raw: Array) -> Fields:
    return Fields(_nibbles(raw, 6) | _fifth_bits(raw, 2), [_half(raw, 0)])


def _q5_1(raw: Array) -> Fields:
    return Fields(_nibbles(raw, 8) | _fifth_bits(raw, 4), [_half(raw, 0), _half(raw, 2) ^ 0x8000])


def _q8_0(raw: Array) -> Fields:
    """Its numbers are signed, unlike all others."""
    return Fields(_field(raw, 2, 34), [_half(raw, 0)])


def _q2_k(raw: Array) -> Fields:
    both = _field(raw, 0, 16, np.uint8)
    quads = _spread(_field(raw, 16, 80), 2, 8)
    return Fields(quads, [_half(raw, 80), _half(raw, 82)], (both & 15, both >> 4))


def _q3_k(raw: Array) -> Fields:
    quads = _spread(_field(raw, 32, 96), 2, 8) | _spread(_field(raw, 0, 32), 1, 8) << 2
    low, high = _field(raw, 96, 104, np.uint8), _field(raw, 104, 108, np.uint8)
    sub_scales = (_spread(low, 4, 8) | _spread(high, 2, 4) << 4) - np.uint8(32)
    return Fields(quads, [_half(raw, 108)], (sub_scales,))


def _six_bit_scales_and_minimums(raw: Array) -> tuple[Array, Array]:
    """The first four of each are whole. The others have their top two bits above those."""
    scales, minimums, rest = np.split(_field(raw, 4, 16, np.uint8), 3)
    return (
        np.concatenate([scales & 63, rest & 15 | scales >> 6 << 4]),
        np.concatenate([minimums & 63, rest >> 4 | minimums >> 6 << 4]),
    )


def _q4_k(raw: Array) -> Fields:
    quads = _spread(_field(raw, 16, 144), 4, 8)
    return Fields(quads, [_half(raw, 0), _half(raw, 2)], _six_bit_scales_and_minimums(raw))


def _q5_k(raw: Array) -> Fields:
    quads = _spread(_field(raw, 48, 176), 4, 8) | _spread(_field(raw, 16, 48), 1, 8) << 4
    return Fields(quads, [_half(raw, 0), _half(raw, 2)], _six_bit_scales_and_minimums(raw))


def _q6_k(raw: Array) -> Fields:
    quads = _spread(_field(raw, 0, 128), 4, 16) | _spread(_field(raw, 128, 192), 2, 8) << 4
    return Fields(quads, [_half(raw, 208)], (_field(raw, 192, 208, np.uint8),))


def _iq4_xs(raw: Array) -> Fields:
    high, low = _field(raw, 2, 4, np.uint8), _field(raw, 4, 8, np.uint8)
    sub_scales = (_spread(low, 4, 1) | _spread(high, 2, 1) << 4) - np.uint8(32)
    return Fields(_nibbles(raw, 8), [_half(raw, 0)], (sub_scales,))


def _mxfp4(raw: Array) -> Fields:
    """The scale is 2 ** (byte - 128), since the table holds each value doubled."""
    exponent = raw[..., 0].astype(np.uint16)
    as_bfloat16 = np.where(exponent < 2, 0x20 << (exponent & 1), exponent - 1 << 7)
    return Fields(_nibbles(raw, 1), [as_bfloat16])


READERS: dict[str, Callable[[Array], Fields]] = {
    **{"Q4_0": _q4_0, "Q4_1": _q4_1, "Q5_0": _q5_0, "Q5_1": _q5_1, "Q8_0": _q8_0},
    **{"Q2_K": _q2_k, "Q3_K": _q3_k, "Q4_K": _q4_k, "Q5_K": _q5_k, "Q6_K": _q6_k},
    **{"IQ4_NL": _q4_0, "IQ4_XS": _iq4_xs, "MXFP4": _mxfp4, "int8": _q8_0},
}
