"""Lays a weight matrix out in the order in which `tile` reads it.

A *panel* holds TILE_WIDTH outputs for every input. Its rows are dealt out in turn to STREAMS
*planes*, so that a linear layer reads each plane front to back, all at once. Padding is zeros.
A row holds one input, or two side by side where one instruction multiplies both: in int16, and in
bfloat16 pairs. Quantized matrices have two planes instead, one for each strip of a panel.
"""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from typing import Any

import ml_dtypes
import numpy as np
from numba import types
from numpy.typing import NDArray

from camshaft.workers.backends.cpu import rounding
from camshaft.workers.backends.cpu.arithmetic import Arithmetic
from camshaft.workers.backends.cpu.codegen.host import LANES, STREAMS, TILE_WIDTH, padded
from camshaft.workers.backends.cpu.codegen.kernel_cache import compile_entry
from camshaft.workers.backends.cpu.kernels.operation import (
    BFLOAT16,
    BFLOAT16_PAIRS,
    FLOAT16,
    FLOAT32,
    INT16_PAIRS,
    QUANTIZED,
)
from camshaft.workers.backends.cpu.quantized.gguf_types import LAYOUTS
from camshaft.workers.backends.cpu.quantized.layout import BLOCK, Layout
from camshaft.workers.backends.cpu.quantized.packing import write_strips
from camshaft.workers.memory import lazy_zeros
from camshaft.workers.weights.matrices import Quantized, Stored, Weight, join, stack

Columns = NDArray[np.int64]  # [panels, TILE_WIDTH]: the output in each column, or -1 for padding

_FORMATS = {
    np.dtype(ml_dtypes.bfloat16): BFLOAT16,
    np.dtype(np.float16): FLOAT16,
    np.dtype(np.float32): FLOAT32,
}
_ARENA_BYTES = 256 << 20
_PAGE_BYTES = 4096
_INTERLEAVED = np.arange(TILE_WIDTH).reshape(2, LANES).T.ravel()


@dataclass(frozen=True)
class Panels:
    """Consecutive outputs of a matrix that are stored in one type."""

    planes: NDArray[np.uint8]  # [planes, panels, bytes]
    weight_format: int
    outputs: int  # of each expert, if it holds several
    bias: NDArray[np.float32] | None = None  # [panels, TILE_WIDTH]
    scales: NDArray[np.float32] | None = None  # likewise, for int16 weights
    # For quantized weights
    layout: Layout | None = None
    blocks: int = 0
    first_input: int = 0


@dataclass(frozen=True)
class PackedMatrix:
    parts: list[Panels]
    inputs: int

    @property
    def outputs(self) -> int:
        return sum(part.outputs for part in self.parts)


class Packer:
    """Packs matrices one after another into large arenas, which can use huge pages."""

    def __init__(self, arithmetic: Arithmetic) -> None:
        self._arithmetic, self._room = arithmetic, np.empty(0, np.uint8)

    def pack(
        self, parts: list[Stored], bias: Weight | None, is_gated: bool, experts: int = 1
    ) -> PackedMatrix:
        """A gated matrix in one type gets a vector of gates and one of ups in each panel.

        Experts follow each other, each with whole panels of its own.
        """
        joined, packed, first = self._join_like_types(parts), [], 0
        for weight in joined:
            outputs, columns = _choose_columns(len(weight), is_gated and len(joined) == 1, experts)
            if isinstance(weight, Quantized):
                panels = self._pack_quantized(weight, columns, outputs)
            else:
                panels = self._pack_floats(weight, columns, outputs)
            if bias is not None:
                panels = replace(panels, bias=_by_column(bias[first:], columns))
            packed.append(panels)
            first += len(weight)
        inputs = len(parts[0].inputs) if isinstance(parts[0], Quantized) else parts[0].shape[1]
        return PackedMatrix(packed, inputs)

    def _join_like_types(self, parts: list[Stored]) -> list[Stored]:
        def quantized_type(part: Stored) -> str | None:
            is_kept = isinstance(part, Quantized) and not self._arithmetic.expands_quantized
            return part.type_name if is_kept else None  # type: ignore[union-attr]

        joined: list[Stored] = []
        for type_name, alike in groupby(parts, quantized_type):
            run = list(alike)
            if type_name:
                joined.append(join(run))
            elif self._arithmetic.linear == "int8":
                joined.append(rounding.to_int8(stack(run)))
            else:
                joined.append(stack(run))
        return joined

    def _pack_quantized(self, weight: Quantized, columns: Columns, outputs: int) -> Panels:
        layout = LAYOUTS[weight.type_name]
        blocks = weight.blocks.shape[1] * weight.block_size // BLOCK
        planes = self._allocate(2, len(columns), layout.strip_bytes(blocks))
        write_plane = partial(write_strips, weight.type_name, weight.blocks)
        with ThreadPoolExecutor(len(planes)) as threads:  # numpy lets go of the GIL
            list(threads.map(write_plane, np.hsplit(columns, 2), planes))
        first = weight.inputs.start
        return Panels(planes, QUANTIZED, outputs, layout=layout, blocks=blocks, first_input=first)

    def _pack_floats(self, weight: Weight, columns: Columns, outputs: int) -> Panels:
        depth, weight_format, scales = weight.shape[1], _FORMATS[weight.dtype], None
        if self._arithmetic.linear == "int16":
            weight_format, (weight, row_scales) = INT16_PAIRS, rounding.to_int16(weight)
            scales = _by_column(row_scales, columns)
        elif self._arithmetic.linear == "bfloat16" and weight_format == BFLOAT16:
            weight_format = BFLOAT16_PAIRS
            weight = np.pad(weight, [(0, 0), (0, 1)]) if depth % 2 else weight
        if weight_format in (INT16_PAIRS, BFLOAT16_PAIRS):
            weight, depth = weight.view(np.uint32), -(-depth // 2)
        order = columns[:, _INTERLEAVED].copy() if weight_format == BFLOAT16 else columns
        turns, word = -(-depth // STREAMS), f"uint{8 * weight.itemsize}"
        planes = self._allocate(STREAMS, len(columns), turns * TILE_WIDTH * weight.itemsize)
        kind = getattr(types, word)
        gather = compile_entry(
            _gather_panels, kind[:, ::1], types.int64[:, ::1], types.int64, kind[:, :, ::1]
        )
        for stream, plane in enumerate(planes):
            panels = plane.view(word).reshape(len(columns), turns, TILE_WIDTH)
            gather(weight.view(word), order, stream, panels)
        return Panels(planes, weight_format, outputs, scales=scales)

    def _allocate(self, planes: int, panels: int, panel_bytes: int) -> NDArray[np.uint8]:
        """Planes start at different places in a page, so that they use different cache sets."""
        size = panels * panel_bytes
        stride = size + (_PAGE_BYTES // STREAMS - size) % _PAGE_BYTES
        count = planes * stride
        if count > len(self._room):
            self._room = lazy_zeros((max(count, _ARENA_BYTES),), np.uint8, huge_pages=True)
        taken, self._room = self._room[:count], self._room[count:]
        return taken.reshape(planes, stride)[:, :size].reshape(planes, panels, panel_bytes)


def _choose_columns(rows: int, is_gated: bool, experts: int) -> tuple[int, Columns]:
    """The number of outputs, and which of the matrix's rows goes where."""
    starts = [0, rows // 2] if is_gated else [0]  # of the gates and of the ups
    outputs = rows // len(starts) // experts
    within = np.arange(padded(outputs)).reshape(-1, TILE_WIDTH // len(starts))
    by_expert = outputs * np.arange(experts)[:, None, None] + within
    halves = [np.where(within < outputs, start + by_expert, -1) for start in starts]
    return outputs, np.concatenate(halves, axis=2).reshape(-1, TILE_WIDTH)


def _by_column(values: Weight, columns: Columns) -> NDArray[np.float32]:
    return np.where(columns >= 0, values.astype(np.float32)[columns], np.float32(0))


def _gather_panels(words: Any, columns: Any, stream: int, panels: Any) -> None:
    turns = min(panels.shape[1], (words.shape[1] - stream + STREAMS - 1) // STREAMS)
    for panel in range(len(columns)):
        for first in range(0, turns, 64):  # as much of the panel as stays in the L1 cache
            for column in range(TILE_WIDTH):
                row = columns[panel, column]
                if row < 0:
                    continue
                source = words[row, STREAMS * first + stream :: STREAMS]
                target = panels[panel, first:, column]
                for turn in range(min(64, turns - first)):
                    target[turn] = source[turn]
