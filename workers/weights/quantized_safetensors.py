"""Reads the quantized matrices of AWQ, GPTQ, compressed-tensors, FP8, MXFP4 and NVFP4.

Each format keeps codes, scales and zero points in tensors of their own, and packs them in its own
way. A reader turns those into `_Terms`, and all formats then get one kind of record:

    scale, any zero point, any sub-scales, and the codes in order, from the low bits of a byte up
"""

import math
from collections.abc import Collection, Mapping
from functools import cache, partial
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from camshaft.protocol.gguf_tensors import GGUF_SCHEMES
from camshaft.protocol.quantization import FP4_DOUBLED, QuantizedFormat, Scheme
from camshaft.workers.weights.gguf_blocks import mxfp4_scales
from camshaft.workers.weights.matrices import FLOAT8, NO_INPUT, Array, Fields, Quantized

# What follows a matrix's name, in place of `weight`, in the names of its parts
_SCALES = "scales", "weight_scale", "weight_scale_inv", "_scales"
ENDINGS = (
    *_SCALES,
    *("qweight", "weight", "weight_packed", "_blocks", "qzeros", "weight_zero_point"),
    *("g_idx", "weight_g_idx", "weight_scale_2", "weight_global_scale"),
)
_RECORD_SIZES = 256, 128, 64, 32
_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]  # the nibble of a word that holds each of its 8 outputs
_SIGN_BIT = np.uint8(128)

Arrays = Mapping[str, Array]


class _Terms(NamedTuple):
    """A whole matrix, with a row for each output."""

    scheme: Scheme  # but for the sizes of its groups
    codes: Array  # bytes
    scales: Array  # a column for each group
    group_size: int
    zero_points: Array | None = None  # like `scales`, and less the scheme's own
    sub_scales: Array | None = None  # a column for each 16 inputs
    group_of: Array | None = None  # each input's group, if they needn't be in order


def is_quantized(endings: Collection[str]) -> bool:
    return any(ending in endings for ending in _SCALES)


def read(
    given: QuantizedFormat, arrays: Arrays, shape: tuple[int, ...], part: range, axis: int
) -> Quantized:
    """Read `part` of one axis of a matrix, or of a stack of them."""
    outputs, inputs = math.prod(shape[:-1]), shape[-1]
    if "qweight" in arrays:
        reader = _awq if given.method == "awq" else _gptq
    elif "weight_scale_2" in arrays or "weight_global_scale" in arrays:
        reader = _nvfp4
    else:
        codes = arrays.get("_blocks", arrays.get("weight_packed"))
        reader = _mxfp4 if codes is not None and codes.dtype == np.uint8 else _scaled
    terms = reader(given, arrays, outputs, inputs)
    spare = terms.codes.shape[1] * 8 // terms.scheme.bits - inputs
    if len(terms.codes) != outputs or not 0 <= spare < 8:
        raise ValueError("the codes have another shape")

    if axis == len(shape) - 1:
        return _make_records(terms, part)
    rows = np.arange(outputs).reshape(shape[:-1]).take(part, axis).ravel()
    by_output = "codes", "scales", "zero_points", "sub_scales"
    if len(rows) < outputs:
        taken = {name: its[rows] for name in by_output if (its := getattr(terms, name)) is not None}
        terms = terms._replace(**taken)
    return _make_records(terms, range(inputs))


def _awq(given: QuantizedFormat, arrays: Arrays, outputs: int, inputs: int) -> _Terms:
    """Both codes and zero points are [inputs or groups, words], with outputs along the words."""

    def in_order(by_nibble: Array) -> Array:
        return by_nibble.reshape(len(by_nibble), -1, 8)[..., _AWQ_NIBBLES].reshape(
            len(by_nibble), -1
        )

    even, odd = (arrays["qweight"].view(np.uint8)[first::2] for first in range(2))
    # Pair up the inputs first, which leaves half as many bytes to transpose.
    pairs = np.stack([even & 15 | odd << 4, even >> 4 | odd & 240], axis=-1)
    zero_points = in_order(_unpack(arrays["qzeros"], 4))
    return _integers(given, 4, in_order(pairs).T, arrays["scales"].T, zero_points.T, inputs)


def _gptq(given: QuantizedFormat, arrays: Arrays, outputs: int, inputs: int) -> _Terms:
    """Codes are [words, outputs], with inputs along the words. Zero points are as in AWQ."""
    bits = _count_bits(len(arrays["qweight"]), inputs)
    codes = np.ascontiguousarray(arrays["qweight"].T).view(np.uint8)
    zero_points = _unpack(arrays["qzeros"], bits)[:, :outputs].astype(np.int16)
    zero_points += given.method == "gptq"  # version 1 stores each less one
    zero_points &= (1 << bits) - 1
    terms = _integers(given, bits, codes, arrays["scales"].T, zero_points.T, inputs)
    return terms._replace(group_of=arrays.get("g_idx"))


def _scaled(given: QuantizedFormat, arrays: Arrays, outputs: int, inputs: int) -> _Terms:
    """Read FP8, or compressed-tensors' integers. A scale may serve many outputs."""
    scales = arrays["weight_scale" if "weight_scale" in arrays else "weight_scale_inv"]
    scales = scales.reshape(len(scales), -1)  # despite its name, the latter multiplies too
    scales = scales.astype(np.float32) if scales.itemsize == 1 else scales
    rows = np.arange(outputs) // _find_group_size(given, outputs, len(scales))
    zero_points = arrays.get("weight_zero_point")
    if "weight_packed" in arrays:
        codes = arrays["weight_packed"].view(np.uint8)
        bits = _count_bits(codes.shape[1] // 4, inputs)
    elif arrays["weight"].dtype == np.int8:
        codes, bits = arrays["weight"].view(np.uint8) ^ _SIGN_BIT, 8
    elif arrays["weight"].dtype == FLOAT8:
        scheme = Scheme(8, scale_type="float32", has_float8_codes=True)
        size = _find_group_size(given, inputs, scales.shape[1])
        return _Terms(
            scheme, arrays["weight"].view(np.uint8), scales[rows].astype(np.float32), size
        )
    else:
        raise ValueError(f"it has scales, and its codes are {arrays['weight'].dtype}")

    if zero_points is not None and zero_points.dtype == np.int32:  # packed along the outputs
        zero_points = _unpack(np.ascontiguousarray(zero_points.T), bits).T[rows]
    elif zero_points is not None:
        zero_points = zero_points.reshape(scales.shape)[rows].astype(np.int16) + (1 << bits - 1)
    terms = _integers(given, bits, codes, scales[rows], zero_points, inputs)
    return terms._replace(group_of=arrays.get("weight_g_idx"))


def _mxfp4(given: QuantizedFormat, arrays: Arrays, outputs: int, inputs: int) -> _Terms:
    names = ("_blocks", "_scales") if "_blocks" in arrays else ("weight_packed", "weight_scale")
    codes, exponents = (arrays[name].view(np.uint8).reshape(outputs, -1) for name in names)
    scales = mxfp4_scales(exponents).view(ml_dtypes.bfloat16)
    return _Terms(GGUF_SCHEMES["MXFP4"], codes, scales, 32)


def _nvfp4(given: QuantizedFormat, arrays: Arrays, outputs: int, inputs: int) -> _Terms:
    if "weight_scale_2" in arrays:  # ModelOpt's multiplies, and compressed-tensors' divides
        codes, scale = arrays["weight"], arrays["weight_scale_2"].item()
    else:
        codes, scale = arrays["weight_packed"], 1 / arrays["weight_global_scale"].item()
    scheme = Scheme(4, 0, FP4_DOUBLED, 16, scale_type="float32", has_float8_sub_scales=True)
    scales = np.full((outputs, 1), scale / 2, np.float32)
    sub_scales = arrays["weight_scale"].view(np.uint8).reshape(outputs, inputs // 16)
    return _Terms(scheme, codes, scales, inputs, sub_scales=sub_scales)


def _integers(
    given: QuantizedFormat,
    bits: int,
    codes: Array,
    scales: Array,
    zero_points: Array | None,
    inputs: int,
) -> _Terms:
    middle = 1 << bits - 1
    size = _find_group_size(given, inputs, scales.shape[1])
    scheme = Scheme(bits, middle, scale_type=scales.dtype.name)  # type: ignore[arg-type]
    if zero_points is None or (zero_points == middle).all():
        return _Terms(scheme, codes, scales, size)
    scheme = scheme._replace(has_offset=True, scales_offset=True)
    return _Terms(
        scheme, codes, scales, size, (zero_points.astype(np.int16) - middle).astype(scales.dtype)
    )


def _count_bits(words: int, inputs: int) -> int:
    return 4 if words == -(-inputs // 8) else 8


def _find_group_size(given: QuantizedFormat, length: int, groups: int) -> int:
    """The last group may be short, so the shapes alone don't always tell."""
    for size in (length, 1, *given.group_sizes):
        if -(-length // size) == groups:
            return size
    raise ValueError(f"no group_size gives {groups} scales for {length} weights")


def _unpack(packed: Array, bits: int) -> Array:
    """Give each field along the last axis a byte, the lowest bits first."""
    raw = packed.view(np.uint8)
    return (
        raw if bits == 8 else np.stack([raw & 15, raw >> 4], axis=-1).reshape(*raw.shape[:-1], -1)
    )


def _make_records(terms: _Terms, inputs: range) -> Quantized:
    bits = terms.scheme.bits
    all_inputs = terms.codes.shape[1] * 8 // bits
    is_one_group = terms.scales.shape[1] == 1
    whole = all_inputs + -all_inputs % 32
    size = next(
        each for each in _RECORD_SIZES if (whole if is_one_group else terms.group_size) % each == 0
    )
    group_of = terms.group_of
    order = None
    if group_of is not None and (group_of != np.arange(len(group_of)) // terms.group_size).any():
        size, order, groups = _regroup(group_of[inputs.start : inputs.stop], size)
        picked = _unpack(terms.codes, bits).take(inputs.start + order, axis=1)
        codes = picked if bits == 8 else picked[:, ::2] | picked[:, 1::2] << 4
        first, used = 0, range(len(inputs))
    else:
        first = inputs.start // size * size
        starts = np.arange(first, inputs.stop, size)
        groups = starts // terms.group_size
        codes = terms.codes[:, first * bits // 8 :]
        used = range(inputs.start - first, inputs.stop - first)

    def by_record(columns: Array, width: int) -> Array:
        columns = columns[:, : len(groups) * width]
        if missing := len(groups) * width - columns.shape[1]:
            columns = np.pad(columns, [(0, 0), (0, missing)])
        return columns.reshape(len(columns), -1, width)

    factors = [each for each in (terms.scales, terms.zero_points) if each is not None]
    fields = [np.ascontiguousarray(each[:, groups])[..., None].view(np.uint8) for each in factors]
    scheme = terms.scheme._replace(group_size=size)
    if terms.sub_scales is not None:
        fields.append(by_record(terms.sub_scales[:, first // 16 :], size // 16))
        scheme = terms.scheme._replace(super_group_size=size)
    fields.append(by_record(codes, size * bits // 8))
    records = np.empty((*fields[0].shape[:2], sum(each.shape[2] for each in fields)), np.uint8)
    np.concatenate(fields, axis=2, out=records)
    return Quantized(scheme, records, _decoder(scheme), used, order)


def _regroup(group_of: Array, size: int) -> tuple[int, Array, Array]:
    """Sort inputs by group. Return a record's size, `Quantized.order`, and each record's group.

    A rank has only some of each group's inputs, so its groups are padded to whole records.
    """
    groups, counts = np.unique(group_of, return_counts=True)
    if np.count_nonzero(counts % size) > 1:
        size = _RECORD_SIZES[-1]
    members = np.split(np.argsort(group_of, kind="stable"), counts.cumsum()[:-1])
    padded = [np.pad(each, (0, -len(each) % size), constant_values=NO_INPUT) for each in members]
    return size, np.concatenate(padded).astype(np.int32), groups.repeat(-(-counts // size))


@cache  # matrices are joined only if they have the very same decoder
def _decoder(scheme: Scheme) -> Any:
    return partial(_decode, scheme)


def _decode(scheme: Scheme, raw: Array) -> Fields:
    def by_position(field: Array, dtype: Any) -> Array:
        return np.ascontiguousarray(np.moveaxis(np.ascontiguousarray(field).view(dtype), -1, 0))

    factors_end = (1 + scheme.has_offset) * scheme.scale_bytes
    codes_start = raw.shape[-1] - scheme.inputs_per_scale * scheme.bits // 8
    factors = by_position(raw[..., :factors_end], f"u{scheme.scale_bytes}")
    sub_scales = (
        (by_position(raw[..., factors_end:codes_start], np.uint8),)
        if scheme.super_group_size
        else ()
    )
    codes = by_position(_unpack(raw[..., codes_start:], scheme.bits), np.uint32)
    return Fields(codes, tuple(factors), sub_scales)
