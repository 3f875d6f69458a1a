"""Lays a weight matrix out in the order in which `tile` reads it.

A *panel* holds TILE_WIDTH outputs for every input. Its rows are dealt out in turn to STREAMS
*planes*, so that a linear layer reads each plane front to back, all at once. Padding is zeros.
Weights keep the checkpoint's type, or become int8. A row holds one input, or two side by side where
one instruction multiplies both: in int8, and in bfloat16 pairs.
"""

from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
from numba import types
from numpy.typing import NDArray

from camshaft.workers.backends.cpu.codegen.host import LANES, STREAMS, TILE_WIDTH, padded
from camshaft.workers.backends.cpu.codegen.kernel_cache import compile_entry
from camshaft.workers.backends.cpu.kernels.operation import (
    BFLOAT16,
    BFLOAT16_PAIRS,
    FLOAT16,
    FLOAT32,
    INT8,
)
from camshaft.workers.memory import lazy_zeros
from camshaft.workers.weights.checkpoint import Weight

_FORMATS = {
    np.dtype(ml_dtypes.bfloat16): BFLOAT16,
    np.dtype(np.float16): FLOAT16,
    np.dtype(np.float32): FLOAT32,
}
_ARENA_BYTES = 256 << 20
_PAGE_SHORTS = 2048
_INTERLEAVED = np.arange(TILE_WIDTH).reshape(2, LANES).T.ravel()
_VALUES_ROUNDED_AT_ONCE = 1 << 16  # as float32, they stay in the L2 cache


@dataclass(frozen=True)
class PackedMatrix:
    planes: NDArray[np.uint16]  # [STREAMS, panels, rows / STREAMS, a row's 16-bit words]
    weight_format: int
    scales: NDArray[np.float32] | None  # [panels, TILE_WIDTH], for int8 weights
    bias: NDArray[np.float32] | None  # [panels, TILE_WIDTH]
    inputs: int
    outputs: int


class Packer:
    """Packs matrices one after another into large arenas, which can use huge pages."""

    def __init__(self, to_int8: bool, in_pairs: bool) -> None:
        self._to_int8, self._in_pairs, self._room = to_int8, in_pairs, np.empty(0, np.uint16)
        words = types.uint16
        self._gather = compile_entry(
            _gather_panels, words[:, :, ::1], types.int64[:, ::1], words[:, ::1]
        )

    def pack(self, weight: Weight, bias: Weight | None) -> PackedMatrix:
        outputs = len(weight)
        columns = np.arange(padded(outputs)).reshape(-1, TILE_WIDTH)
        return self._pack(weight, bias, np.where(columns < outputs, columns, -1), outputs)

    def pack_gated(self, gate_then_up: Weight, bias: Weight | None) -> PackedMatrix:
        """Each panel gets a vector of gates and the matching vector of ups."""
        outputs = len(gate_then_up) // 2
        gates = np.arange(padded(outputs)).reshape(-1, LANES)
        columns = [np.where(gates < outputs, gates + offset, -1) for offset in (0, outputs)]
        return self._pack(gate_then_up, bias, np.hstack(columns), outputs)

    def _pack(
        self, weight: Weight, bias: Weight | None, columns: NDArray[np.int64], outputs: int
    ) -> PackedMatrix:
        """`columns[panel, column]` is a row of `weight`, or -1 for padding."""

        def by_column(values: Weight | None) -> NDArray[np.float32] | None:
            if values is None:
                return None
            return np.where(columns >= 0, values.astype(np.float32)[columns], np.float32(0))

        inputs, weight_format, scales = weight.shape[1], _FORMATS[weight.dtype], None
        if self._to_int8:
            weight_format, (weight, scales) = INT8, _round_to_int8(weight)
        elif self._in_pairs and weight_format == BFLOAT16:
            even = np.pad(weight, [(0, 0), (0, 1)]) if inputs % 2 else weight
            weight_format, weight = BFLOAT16_PAIRS, even.view(np.uint32)
        order = columns[:, _INTERLEAVED].copy() if weight_format == BFLOAT16 else columns
        words = weight.view(np.uint16).reshape(len(weight), -1, max(weight.itemsize // 2, 1))
        shape = len(columns), -(-words.shape[1] // STREAMS), TILE_WIDTH * words.shape[2]
        size = int(np.prod(shape))
        self._gather(words, order, memory := self._allocate(size))
        planes = memory[:, :size].reshape(STREAMS, *shape)
        return PackedMatrix(
            planes, weight_format, by_column(scales), by_column(bias), inputs, outputs
        )

    def _allocate(self, size: int) -> NDArray[np.uint16]:
        """Planes start at different places in a page, so that they use different cache sets."""
        stride = size + (_PAGE_SHORTS // STREAMS - size) % _PAGE_SHORTS
        count = STREAMS * stride
        if count > len(self._room):
            self._room = lazy_zeros((max(count, _ARENA_BYTES // 2),), np.uint16, huge_pages=True)
        taken, self._room = self._room[:count], self._room[count:]
        return taken.reshape(STREAMS, stride)


def _round_to_int8(weight: Weight) -> tuple[NDArray[np.int8], NDArray[np.float32]]:
    """Each output's largest weight becomes 127 or -127. Inputs are padded to an even number."""
    outputs, inputs = weight.shape
    rounded = np.zeros((outputs, inputs + inputs % 2), np.int8)
    scales, rows = np.empty(outputs, np.float32), max(_VALUES_ROUNDED_AT_ONCE // inputs, 1)
    for first in range(0, outputs, rows):
        part = weight[first : first + rows].astype(np.float32)
        scales[first : first + rows] = scale = np.maximum(np.abs(part).max(axis=1), 1e-30) / 127
        with np.errstate(invalid="ignore"):  # a NaN or an infinity lives on in the scale
            part /= scale[:, None]
            rounded[first : first + rows, :inputs] = np.rint(part, out=part)
    return rounded, scales


def _gather_panels(words: Any, columns: Any, planes: Any) -> None:
    depth, size = words.shape[1:]
    turns, row_size = -(-depth // STREAMS), TILE_WIDTH * size
    for panel in range(len(columns)):
        for first in range(0, depth, 256):  # as much of the panel as stays in the L1 cache
            start = (panel * turns + first // STREAMS) * row_size
            for column in range(TILE_WIDTH):
                row = columns[panel, column]
                for word in range(size if row >= 0 else 0):
                    for stream in range(STREAMS):
                        source = words[row, first + stream : first + 256 : STREAMS, word]
                        target = planes[stream, start + column * size + word :: row_size]
                        for k in range(len(source)):
                            target[k] = source[k]
