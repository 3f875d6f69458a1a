"""Decodes the blocks of each of GGUF's quantized types, without loss.

`protocol/gguf_tensors.py` has each type's `Scheme`, and the decoders here know only where the
fields lie in a block. Their argument `raw` is [..., the bytes of a block].
"""

from collections.abc import Callable
from functools import cache

import numpy as np

from camshaft.protocol.gguf_tensors import GGUF_SCHEMES
from camshaft.workers.weights.matrices import EVERY_BYTE, Array, Fields


def _field(raw: Array, start: int, end: int, dtype: type = np.uint32) -> Array:
    """Read bytes `start` to `end` of every GGUF block, as [items of `dtype`, ...]."""
    return np.ascontiguousarray(np.moveaxis(raw[..., start:end].view(dtype), -1, 0))


def _half(raw: Array, start: int) -> Array:
    """Read the bits of the 16-bit float at byte `start`."""
    return _field(raw, start, start + 2, np.uint16)[0]  # type: ignore[no-any-return]


def _negated_half(raw: Array, start: int) -> Array:
    """Read the offset of Q4_1 or Q5_1, which add theirs where a `Scheme` subtracts it."""
    return _half(raw, start) ^ 0x8000


def _unpack(packed: Array, width: int, run: int) -> Array:
    """Give each field of `width` bits a byte of its own.

    Every `run` items along the first axis yield the lowest field of each of their bytes, then the
    next field of each, and so on.
    """
    mask = packed.dtype.type(((1 << width) - 1) * (EVERY_BYTE if packed.itemsize == 4 else 1))
    runs = packed.reshape(len(packed) // run, 1, -1)
    shifts = np.arange(0, 8, width, dtype=packed.dtype)[:, None]
    return ((runs >> shifts) & mask).reshape(-1, *packed.shape[1:])  # type: ignore[no-any-return]


def _nibbles(raw: Array, start: int) -> Array:
    """Unpack 4-bit codes from byte `start` on. Of each 32, the low nibbles are the first 16."""
    return _unpack(_field(raw, start, raw.shape[-1]), 4, 4)


def _one_to_a_byte(bits: Array) -> Array:
    """Spread each byte's bits over the bytes of two words."""
    nibbles = _unpack(bits.astype(np.uint8), 4, 1).astype(np.uint32)
    return nibbles * np.uint32(0x00204081) & np.uint32(EVERY_BYTE)  # bit n goes to byte n


def _fifth_bits(raw: Array, start: int) -> Array:
    """Unpack the top bits of Q5_0's and Q5_1's codes, which lie in order in one 32-bit word."""
    return _one_to_a_byte(_field(raw, start, start + 4, np.uint8)) << 4


def _six_bit_sub_factors(raw: Array) -> tuple[Array, Array]:
    """Unpack the eight sub-scales and sub-offsets of Q4_K and Q5_K.

    The first four of each are the low 6 bits of a byte. The last four have their top 2 bits in the
    rest of those bytes, and their low 4 bits in `nibbles`.
    """
    scales, offsets, nibbles = np.split(_field(raw, 4, 16, np.uint8), 3)
    return (
        np.concatenate([scales & 63, nibbles & 15 | scales >> 6 << 4]),
        np.concatenate([offsets & 63, nibbles >> 4 | offsets >> 6 << 4]),
    )


def _q8_0(raw: Array) -> Fields:
    codes = _field(raw, 2, 34) ^ np.uint32(128 * EVERY_BYTE)  # the file's are signed
    return Fields(codes, (_half(raw, 0),))


def _q4_0(raw: Array) -> Fields:
    return Fields(_nibbles(raw, 2), (_half(raw, 0),))


def _q4_1(raw: Array) -> Fields:
    return Fields(_nibbles(raw, 4), (_half(raw, 0), _negated_half(raw, 2)))


def _q5_0(raw: Array) -> Fields:
    return Fields(_nibbles(raw, 6) | _fifth_bits(raw, 2), (_half(raw, 0),))


def _q5_1(raw: Array) -> Fields:
    return Fields(_nibbles(raw, 8) | _fifth_bits(raw, 4), (_half(raw, 0), _negated_half(raw, 2)))


def _q2_k(raw: Array) -> Fields:
    codes = _unpack(_field(raw, 16, 80), 2, 8)
    both = _field(raw, 0, 16, np.uint8)
    return Fields(codes, (_half(raw, 80), _half(raw, 82)), (both & 15, both >> 4))


def _q3_k(raw: Array) -> Fields:
    codes = _unpack(_field(raw, 32, 96), 2, 8) | _unpack(_field(raw, 0, 32), 1, 8) << 2
    low = _unpack(_field(raw, 96, 104, np.uint8), 4, 8)
    high = _unpack(_field(raw, 104, 108, np.uint8), 2, 4)
    return Fields(codes, (_half(raw, 108),), ((low | high << 4) - np.uint8(32),))


def _q4_k(raw: Array) -> Fields:
    codes = _unpack(_field(raw, 16, 144), 4, 8)
    return Fields(codes, (_half(raw, 0), _half(raw, 2)), _six_bit_sub_factors(raw))


def _q5_k(raw: Array) -> Fields:
    codes = _unpack(_field(raw, 48, 176), 4, 8) | _unpack(_field(raw, 16, 48), 1, 8) << 4
    return Fields(codes, (_half(raw, 0), _half(raw, 2)), _six_bit_sub_factors(raw))


def _q6_k(raw: Array) -> Fields:
    codes = _unpack(_field(raw, 0, 128), 4, 16) | _unpack(_field(raw, 128, 192), 2, 8) << 4
    return Fields(codes, (_half(raw, 208),), (_field(raw, 192, 208, np.uint8),))


def _iq4_xs(raw: Array) -> Fields:
    low = _unpack(_field(raw, 4, 8, np.uint8), 4, 1)
    high = _unpack(_field(raw, 2, 4, np.uint8), 2, 1)
    return Fields(_nibbles(raw, 8), (_half(raw, 0),), ((low | high << 4) - np.uint8(32),))


def mxfp4_scales(exponents: Array) -> Array:
    """Return the bits of 2 ** (byte - 128) as a bfloat16. The two smallest are subnormal."""
    wide = exponents.astype(np.uint16)
    return np.where(wide < 2, 0x20 << (wide & 1), wide - 1 << 7)


def _mxfp4(raw: Array) -> Fields:
    return Fields(_nibbles(raw, 1), (mxfp4_scales(raw[..., 0]),))


# IQ1, IQ2 and IQ3 store an index into a *grid* for each 4 or 8 weights, and signs for each 8.


@cache
def _grid(type_name: str) -> Array:
    """Return the codes, as [words, entries]. IQ1's entries come twice: plus 1/8, then minus."""
    from gguf import quants

    source = getattr(quants, type_name)
    source.init_grid()
    values = source.grid[0, 0]
    if type_name.startswith("IQ1"):
        values = np.concatenate([8 * values + 1, 8 * values - 1])
    codes = np.argmax(values[..., None] == GGUF_SCHEMES[type_name].codebook, axis=-1)
    return np.ascontiguousarray(codes.astype(np.uint8).view(np.uint32).T)


def _from_grid(
    type_name: str, indexes: Array, signs: Array | None, scale: Array, steps: Array
) -> Fields:
    """`scale` is a float32, and each sub-scale is 2 * step + 1."""
    codes = np.stack([words.take(indexes) for words in _grid(type_name)], axis=1)
    codes = codes.reshape(-1, *indexes.shape[1:])
    if signs is not None:
        codes |= _one_to_a_byte(signs) << GGUF_SCHEMES[type_name].bits - 1
    return Fields(codes, (scale.view(np.uint32),), ((2 * steps + 1).astype(np.uint8),))


def _scale(bits: Array, factor: float) -> Array:
    with np.errstate(invalid="ignore"):  # `repacking` tries random bits
        return bits.view(np.float16).astype(np.float32) * np.float32(factor)


def _with_parity(seven_signs: Array) -> Array:
    """The eighth sign makes the number of negative ones even."""
    signs = (seven_signs & 127).astype(np.uint8)
    return signs | np.bitwise_count(signs) << 7


def _four_fields(words: Array, width: int) -> Array:
    """Shift each of a word's four lowest fields down, into an item of its own."""
    return np.stack([words >> n * width for n in range(4)], axis=1).reshape(-1, *words.shape[1:])


def _bytes(raw: Array, start: int, end: int, width: int = 8) -> Array:
    """Read fields of `width` bits that lie in order, as uint16."""
    return _unpack(_field(raw, start, end, np.uint8), width, 1).astype(np.uint16)


def _iq1_s(raw: Array) -> Fields:
    high = _field(raw, 34, 50, np.uint16)
    indexes = (
        _bytes(raw, 2, 34) | (_four_fields(high, 3) & 7) << 8 | (high >> 15 << 11).repeat(4, 0)
    )
    return _from_grid("IQ1_S", indexes, None, _scale(_half(raw, 0), 1 / 8), high >> 12 & 7)


def _iq1_m(raw: Array) -> Fields:
    words = _field(raw, 48, 56, np.uint16)  # their top nibbles make the scale
    scale = np.bitwise_or.reduce([word >> 12 << 4 * n for n, word in enumerate(words)])
    indexes = _bytes(raw, 0, 32) | _bytes(raw, 32, 48, 4) << 8
    return _from_grid("IQ1_M", indexes, None, _scale(scale, 1 / 8), _four_fields(words, 3) & 7)


def _iq2_xxs(raw: Array) -> Fields:
    words = _field(raw, 2, 66)
    indexes = _four_fields(words[::2], 8) & 255
    signs = _with_parity(_four_fields(words[1::2], 7))
    return _from_grid("IQ2_XXS", indexes, signs, _scale(_half(raw, 0), 1 / 8), words[1::2] >> 28)


def _iq2_xs(raw: Array) -> Fields:
    words = _field(raw, 2, 66, np.uint16)
    scale = _scale(_half(raw, 0), 1 / 8)
    return _from_grid(
        "IQ2_XS", words & 511, _with_parity(words >> 9), scale, _bytes(raw, 66, 74, 4)
    )


def _iq2_s(raw: Array) -> Fields:
    indexes = _bytes(raw, 2, 34) | _bytes(raw, 66, 74, 2) << 8
    scale = _scale(_half(raw, 0), 1 / 8)
    return _from_grid("IQ2_S", indexes, _bytes(raw, 34, 66), scale, _bytes(raw, 74, 82, 4))


def _iq3_xxs(raw: Array) -> Fields:
    words = _field(raw, 66, 98)
    signs = _with_parity(_four_fields(words, 7))
    return _from_grid(
        "IQ3_XXS", _bytes(raw, 2, 66), signs, _scale(_half(raw, 0), 1 / 4), words >> 28
    )


def _iq3_s(raw: Array) -> Fields:
    indexes = _bytes(raw, 2, 66) | _bytes(raw, 66, 74, 1) << 8
    scale = _scale(_half(raw, 0), 1)
    return _from_grid("IQ3_S", indexes, _bytes(raw, 74, 106), scale, _bytes(raw, 106, 110, 4))


DECODERS: dict[str, Callable[[Array], Fields]] = {
    "Q8_0": _q8_0,
    "Q4_0": _q4_0,
    "Q4_1": _q4_1,
    "Q5_0": _q5_0,
    "Q5_1": _q5_1,
    "Q2_K": _q2_k,
    "Q3_K": _q3_k,
    "Q4_K": _q4_k,
    "Q5_K": _q5_k,
    "Q6_K": _q6_k,
    "IQ1_S": _iq1_s,
    "IQ1_M": _iq1_m,
    "IQ2_XXS": _iq2_xxs,
    "IQ2_XS": _iq2_xs,
    "IQ2_S": _iq2_s,
    "IQ3_XXS": _iq3_xxs,
    "IQ3_S": _iq3_s,
    "IQ4_NL": _q4_0,
    "IQ4_XS": _iq4_xs,
    "MXFP4": _mxfp4,
}
