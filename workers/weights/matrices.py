"""A matrix on its way from a checkpoint to a back end: floats, or quantized weights.

Back ends know no file format. To add a quantized one, describe it as a `Scheme`, and write a
`Checkpoint` that returns `Quantized` matrices with a function that decodes their bytes to `Fields`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from camshaft.protocol.quantization import Scheme

Array = NDArray[Any]
Weight = NDArray[Any]  # bfloat16, float16 or float32

EVERY_BYTE = 0x01010101  # a byte times this is repeated in all four bytes of a 32-bit word

FLOAT8 = ml_dtypes.float8_e4m3fn
NO_INPUT = -1  # in `Quantized.order`

_SCALE_TYPES = {"float16": np.float16, "bfloat16": ml_dtypes.bfloat16, "float32": np.float32}
_BYTES_AT_ONCE = 1 << 20  # enough to hide the cost of numpy's calls, and few enough to stay cached


class Fields(NamedTuple):
    """The terms of `Scheme`'s formula, decoded from records of the shape [..., bytes].

    The position within a record is the first axis, so that numpy loops over long runs of records.
    """

    codes: Array  # uint32 [inputs / 4, ...]: each word holds four consecutive codes, one to a byte
    # The bits of the scales, and then of the offsets if there are any. Each is unsigned [...].
    factors: tuple[Array, ...]
    # Likewise the bits of the sub-scales and sub-offsets. Each is uint8 [quantization groups, ...].
    sub_factors: tuple[Array, ...] = ()


@dataclass(frozen=True)
class Quantized:
    """A quantized matrix, still in its reader's encoding.

    A *record* is the bytes of the weights that share one scale, such as a GGUF block. One of all
    zeros must decode to weights of zero, since back ends pad with those. Decoded codes take a byte
    each, so back ends decode only `rows_at_once` rows at a time as they pack them.
    """

    scheme: Scheme
    records: NDArray[np.uint8]  # [outputs, records, bytes]
    decode: Callable[[NDArray[np.uint8]], Fields]
    inputs: range  # the ones to use: a rank's slice may begin and end inside a record
    # The input that each stored one multiplies, if GPTQ's desc_act has regrouped them
    order: NDArray[np.int32] | None = None

    def __len__(self) -> int:
        return len(self.records)

    @property
    def stored_inputs(self) -> int:
        return int(self.records.shape[1] * self.scheme.inputs_per_scale)

    @property
    def rows_at_once(self) -> int:
        return max(_BYTES_AT_ONCE // int(self.records[0].size), 1)

    @property
    def encoding(self) -> object:
        """A key that is equal for matrices whose records can be concatenated."""
        order = None if self.order is None else self.order.tobytes()
        return self.scheme, self.decode, order

    def dequantize(self) -> NDArray[np.float32]:
        weights = np.empty((len(self), len(self.inputs)), np.float32)
        for first in range(0, len(self), self.rows_at_once):
            rows = slice(first, first + self.rows_at_once)
            whole = _dequantize(self.scheme, self.decode(self.records[rows]))
            if self.order is None:
                weights[rows] = whole[:, self.inputs.start : self.inputs.stop]
            else:
                is_used = self.order != NO_INPUT
                weights[rows, self.order[is_used]] = whole[:, is_used]
        return weights


def _dequantize(scheme: Scheme, fields: Fields) -> Array:
    """Apply the scheme's formula to records of [rows, records], which gives [rows, inputs]."""
    codes = np.ascontiguousarray(np.moveaxis(fields.codes, 0, -1)).view(np.uint8)
    codes = codes.reshape(*codes.shape[:2], -1, scheme.group_size)
    weights: NDArray[np.float32]
    if scheme.has_float8_codes:
        weights = codes.view(FLOAT8).astype(np.float32)
    elif scheme.codebook:
        weights = np.array(scheme.codebook, np.float32).take(codes)
    else:
        weights = np.subtract(codes, scheme.zero_point, dtype=np.float32)
    scale_type = _SCALE_TYPES[scheme.scale_type]
    factors = [bits.view(scale_type).astype(np.float32)[..., None] for bits in fields.factors]
    for index, bits in enumerate(fields.sub_factors):
        sub_factors = bits.view(FLOAT8 if scheme.has_float8_sub_scales else np.int8)
        factors[index] = factors[index] * np.moveaxis(sub_factors, 0, -1).astype(np.float32)
    if scheme.scales_offset:
        factors[1] *= factors[0]
    weights *= factors[0][..., None]
    if scheme.has_offset:
        weights -= factors[1][..., None]
    return np.reshape(weights, (len(weights), -1))


Stored = Weight | Quantized  # [outputs, inputs]


def count_inputs(matrix: Stored) -> int:
    return len(matrix.inputs) if isinstance(matrix, Quantized) else int(matrix.shape[1])


def stack(parts: Sequence[Stored]) -> Weight:
    """Concatenate the outputs of matrices with the same inputs, dequantizing any that need it."""
    weights = [part.dequantize() if isinstance(part, Quantized) else part for part in parts]
    if len({weight.dtype for weight in weights}) > 1:
        weights = [weight.astype(np.float32) for weight in weights]
    return np.concatenate(weights) if len(weights) > 1 else weights[0]


def join(parts: Sequence[Stored]) -> Stored:
    """Concatenate like `stack`, but keep the parts quantized if they all have one encoding."""
    quantized = [part for part in parts if isinstance(part, Quantized)]
    if len(quantized) < len(parts) or len({part.encoding for part in quantized}) > 1:
        return stack(parts)
    if len(quantized) == 1:
        return quantized[0]
    return replace(quantized[0], records=np.concatenate([part.records for part in quantized]))


def take_rows(matrix: Stored, rows: NDArray[np.int64] | slice) -> Stored:
    if isinstance(matrix, Quantized):
        return replace(matrix, records=matrix.records[rows])
    return matrix[rows]
