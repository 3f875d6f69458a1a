"""Reads tensors from GGUF files, and decodes the GGUF blocks of each quantized type without loss.

The frontend has already found where each tensor is. `protocol/gguf_tensors.py` has each type's
`Scheme`, and the decoders here know only where the fields lie in a GGUF block.
"""

import math
from collections.abc import Callable

import ml_dtypes
import numpy as np

from camshaft.errors import ModelError
from camshaft.protocol.gguf_tensors import GgufTensor
from camshaft.workers.weights.checkpoint import Checkpoint
from camshaft.workers.weights.matrices import EVERY_BYTE, Array, Fields, Quantized, Stored

_FLOAT_TYPES = {"F32": np.float32, "F16": np.float16, "BF16": ml_dtypes.bfloat16}


class GgufCheckpoint(Checkpoint):
    def __init__(self, files: list[str], tensors: dict[str, GgufTensor], dtype: str) -> None:
        super().__init__(dtype)
        self._files = files
        self._tensors = tensors

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def _read(self, name: str, shape: tuple[int, ...], part: range, axis: int) -> Stored:
        tensor = self._find(name, shape)
        is_stack = len(shape) == 3  # [experts, outputs, inputs]
        all_rows = math.prod(shape[:2]) if is_stack else shape[0]
        rows = self._read_rows(name, tensor, all_rows, part if axis == 0 else range(all_rows))
        if is_stack and axis == 1:
            by_expert = rows.reshape(*shape[:2], -1)[:, part.start : part.stop]
            rows = by_expert.reshape(-1, rows.shape[1])
        inputs = part if axis == len(shape) - 1 else range(shape[-1])

        if tensor.scheme is None:
            values: Array = rows.view(_FLOAT_TYPES[tensor.type_name])
            if len(shape) == 1:
                return values.flatten()
            return values[:, inputs.start : inputs.stop].copy()  # it may outlive the file
        size = tensor.scheme.inputs_per_scale  # a GGUF block has one scale
        first = inputs.start // size
        end = math.ceil(inputs.stop / size)
        records = rows.reshape(len(rows), shape[-1] // size, -1)[:, first:end]
        used = range(inputs.start - first * size, inputs.stop - first * size)
        return Quantized(tensor.scheme, records, DECODERS[tensor.type_name], used)

    def _find(self, name: str, shape: tuple[int, ...]) -> GgufTensor:
        if (tensor := self._tensors.get(name)) is None:
            raise ModelError(f"{self._files[0]} has no tensor {name}. Convert the model again.")
        if _squeezed(tensor.shape) != _squeezed(shape):  # the converter drops axes of length 1
            raise ModelError(
                f"{name} has shape {list(tensor.shape)}, but the metadata of {self._files[0]} "
                f"implies {list(shape)}."
            )
        return tensor

    def _read_rows(self, name: str, tensor: GgufTensor, all_rows: int, rows: range) -> Array:
        """Read some of a tensor's rows, as [rows, bytes]."""
        path = self._files[tensor.file]
        row_bytes = tensor.size // all_rows
        start = tensor.offset + rows.start * row_bytes
        try:
            # Only this tensor is mapped, or the whole file would count towards resident memory.
            data: Array = np.asarray(np.memmap(path, np.uint8, "c", start, (len(rows), row_bytes)))
        except (OSError, ValueError) as error:
            raise ModelError(f"Can't read {name} from {path}: {error}") from None
        if head_dim := tensor.interleaved_head_dim:  # a rank's rows are whole heads
            pairs = data.reshape(-1, head_dim // 2, 2, row_bytes)
            return pairs.swapaxes(1, 2).reshape(data.shape)
        return data


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [length for length in shape if length != 1]


# In the rest of this file, `raw` is [..., the bytes of a GGUF block].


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


def _fifth_bits(raw: Array, start: int) -> Array:
    """Unpack the top bits of Q5_0's and Q5_1's codes, which lie in order in one 32-bit word."""
    nibbles = _unpack(_field(raw, start, start + 4, np.uint8), 4, 1).astype(np.uint32)
    one_to_a_byte = nibbles * np.uint32(0x00204081) & np.uint32(EVERY_BYTE)  # bit n goes to byte n
    return one_to_a_byte << 4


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


def _mxfp4(raw: Array) -> Fields:
    """The scale is 2 ** (byte - 128) as a bfloat16, in which the two smallest are subnormal."""
    exponent = raw[..., 0].astype(np.uint16)
    scales = np.where(exponent < 2, 0x20 << (exponent & 1), exponent - 1 << 7)
    return Fields(_nibbles(raw, 1), (scales,))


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
    "IQ4_NL": _q4_0,
    "IQ4_XS": _iq4_xs,
    "MXFP4": _mxfp4,
}
