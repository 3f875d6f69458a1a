"""Lays a weight matrix out in the order in which `tile` reads it.

A *panel* holds TILE_WIDTH outputs for every input, [inputs][TILE_WIDTH], so that a linear layer
reads memory front to back. Weights keep the checkpoint's type. The last panel is padded with zeros.
"""

from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
from numba import types
from numpy.typing import NDArray

from camshaft.workers.backends.cpu.host import LANES, TILE_WIDTH, padded
from camshaft.workers.backends.cpu.kernel_cache import compile_entry
from camshaft.workers.backends.cpu.operation import BFLOAT16, FLOAT16, FLOAT32
from camshaft.workers.checkpoint import Weight
from camshaft.workers.memory import lazy_zeros

_FORMATS = {
    np.dtype(ml_dtypes.bfloat16): BFLOAT16,
    np.dtype(np.float16): FLOAT16,
    np.dtype(np.float32): FLOAT32,
}
_ARENA_BYTES = 256 << 20
_INTERLEAVED = np.arange(TILE_WIDTH).reshape(2, LANES).T.ravel()


@dataclass(frozen=True)
class PackedMatrix:
    panels: NDArray[np.uint16]  # [panels, inputs, TILE_WIDTH, 16-bit words in a weight]
    weight_format: int
    bias: NDArray[np.float32] | None  # [panels, TILE_WIDTH]
    outputs: int


class Packer:
    """Packs matrices one after another into large arenas, which can use huge pages."""

    def __init__(self) -> None:
        self._room = np.empty(0, np.uint16)
        words = types.uint16
        self._gather = compile_entry(
            _gather_panels, words[:, :, ::1], types.int64[:, ::1], words[:, :, :, ::1]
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
        if bias is not None:
            bias = np.where(columns >= 0, bias.astype(np.float32)[columns], np.float32(0))
        weight_format = _FORMATS[weight.dtype]
        if weight_format == BFLOAT16:
            columns = np.ascontiguousarray(columns[:, _INTERLEAVED])
        words = weight.view(np.uint16).reshape(*weight.shape, -1)
        panels = self._allocate((len(columns), words.shape[1], TILE_WIDTH, words.shape[2]))
        self._gather(words, columns, panels)
        return PackedMatrix(panels, weight_format, bias, outputs)

    def _allocate(self, shape: tuple[int, ...]) -> NDArray[np.uint16]:
        count = int(np.prod(shape))
        if count > len(self._room):
            self._room = lazy_zeros((max(count, _ARENA_BYTES // 2),), np.uint16, huge_pages=True)
        taken, self._room = self._room[:count], self._room[count:]
        return taken.reshape(shape)


def _gather_panels(words: Any, columns: Any, panels: Any) -> None:
    depth = words.shape[1]
    for panel in range(len(columns)):
        for first in range(0, depth, 256):  # as much of the panel as stays in the L1 cache
            for column in range(TILE_WIDTH):
                row = columns[panel, column]
                for word in range(words.shape[2] if row >= 0 else 0):
                    source = words[row, first : first + 256, word]
                    target = panels[panel, first : first + 256, column, word]
                    for k in range(len(source)):
                        target[k] = source[k]
