"""Lays a weight matrix out in the order in which the matrix multiplication kernels read it.

A *panel* holds TILE_WIDTH outputs for every input. Its rows go round-robin to STREAMS *planes*,
which a linear layer reads front to back, all at the same time. Padding is zeros. A row holds one
input, or two side by side where one instruction multiplies both: in int16, and in bfloat16 pairs.
Quantized matrices have two planes instead, one for each strip of a panel (`quantized/layout.py`).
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
from camshaft.workers.backends.cpu.quantized.layout import BLOCK, Layout
from camshaft.workers.backends.cpu.quantized.packing import layout_for, write_strips
from camshaft.workers.memory import lazy_zeros
from camshaft.workers.weights.matrices import Quantized, Stored, Weight, count_inputs, join, stack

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
    outputs: int  # per expert, in a matrix of experts
    bias: NDArray[np.float32] | None = None  # [panels, TILE_WIDTH]
    scales: NDArray[np.float32] | None = None  # [panels, TILE_WIDTH], for int16 weights
    # The rest is set only for quantized weights.
    layout: Layout | None = None
    blocks: int = 0  # the length of a strip, in runs of BLOCK inputs
    first_input: int = 0  # where this rank's slice begins in a strip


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
        self._arithmetic = arithmetic
        self._arena = np.empty(0, np.uint8)  # what is left of the latest one

    def pack(
        self, parts: list[Stored], bias: Weight | None, is_gated: bool, experts: int = 1
    ) -> PackedMatrix:
        """Pack the outputs of all `parts` as one matrix.

        If a gated matrix has one type, each panel gets a vector of gates and a vector of ups.
        Experts follow each other, each with whole panels of its own.
        """
        joined = self._join_like_types(parts)
        packed = []
        first_output = 0
        for weight in joined:
            outputs, columns = _choose_columns(len(weight), is_gated and len(joined) == 1, experts)
            if isinstance(weight, Quantized):
                panels = self._pack_quantized(weight, columns, outputs)
            else:
                panels = self._pack_floats(weight, columns, outputs)
            if bias is not None:
                panels = replace(panels, bias=_by_column(bias[first_output:], columns))
            packed.append(panels)
            first_output += len(weight)
        return PackedMatrix(packed, count_inputs(parts[0]))

    def _join_like_types(self, parts: list[Stored]) -> list[Stored]:
        def kept_encoding(part: Stored) -> object:
            if isinstance(part, Quantized) and not self._arithmetic.expands_quantized:
                return part.encoding
            return None

        joined: list[Stored] = []
        for encoding, alike in groupby(parts, kept_encoding):
            run = list(alike)
            if encoding:
                joined.append(join(run))
            elif self._arithmetic.linear == "int8":
                joined.append(rounding.to_int8(stack(run)))
            else:
                joined.append(stack(run))
        return joined

    def _pack_quantized(self, weight: Quantized, columns: Columns, outputs: int) -> Panels:
        layout = layout_for(weight.scheme)
        blocks = weight.stored_inputs // BLOCK
        planes = self._allocate(2, len(columns), layout.strip_bytes(blocks))
        with ThreadPoolExecutor(len(planes)) as threads:  # numpy releases the GIL
            list(threads.map(partial(write_strips, weight), np.hsplit(columns, 2), planes))
        first = weight.inputs.start
        return Panels(planes, QUANTIZED, outputs, layout=layout, blocks=blocks, first_input=first)

    def _pack_floats(self, weight: Weight, columns: Columns, outputs: int) -> Panels:
        depth = weight.shape[1]
        weight_format = _FORMATS[weight.dtype]
        scales = None
        if self._arithmetic.linear == "int16":
            weight_format = INT16_PAIRS
            weight, row_scales = rounding.to_int16(weight)
            scales = _by_column(row_scales, columns)
        elif self._arithmetic.linear == "bfloat16" and weight_format == BFLOAT16:
            weight_format = BFLOAT16_PAIRS
            weight = np.pad(weight, [(0, 0), (0, 1)]) if depth % 2 else weight
        if weight_format in (INT16_PAIRS, BFLOAT16_PAIRS):
            weight = weight.view(np.uint32)
            depth = -(-depth // 2)
        order = columns[:, _INTERLEAVED].copy() if weight_format == BFLOAT16 else columns
        turns = -(-depth // STREAMS)  # a panel's rows in each plane
        planes = self._allocate(STREAMS, len(columns), turns * TILE_WIDTH * weight.itemsize)
        word = f"uint{8 * weight.itemsize}"
        kind = getattr(types, word)
        gather = compile_entry(
            _gather_panels, kind[:, ::1], types.int64[:, ::1], types.int64, kind[:, :, ::1]
        )
        for stream, plane in enumerate(planes):
            panels = plane.view(word).reshape(len(columns), turns, TILE_WIDTH)
            gather(weight.view(word), order, stream, panels)
        return Panels(planes, weight_format, outputs, scales=scales)

    def _allocate(self, planes: int, panels: int, panel_bytes: int) -> NDArray[np.uint8]:
        """Allocate planes that start at different page offsets, and so use different cache sets."""
        size = panels * panel_bytes
        stride = size + (_PAGE_BYTES // STREAMS - size) % _PAGE_BYTES
        count = planes * stride
        if count > len(self._arena):
            self._arena = lazy_zeros((max(count, _ARENA_BYTES),), np.uint8, huge_pages=True)
        taken = self._arena[:count]
        self._arena = self._arena[count:]
        return taken.reshape(planes, stride)[:, :size].reshape(planes, panels, panel_bytes)


def _choose_columns(rows: int, is_gated: bool, experts: int) -> tuple[int, Columns]:
    """Return the outputs per expert, and which of the matrix's rows goes in each column."""
    starts = [0, rows // 2] if is_gated else [0]  # of the gates and of the ups
    outputs = rows // len(starts) // experts
    within = np.arange(padded(outputs)).reshape(-1, TILE_WIDTH // len(starts))
    by_expert = outputs * np.arange(experts)[:, None, None] + within
    halves = [np.where(within < outputs, start + by_expert, -1) for start in starts]
    return outputs, np.concatenate(halves, axis=2).reshape(-1, TILE_WIDTH)


def _by_column(values: Weight, columns: Columns) -> NDArray[np.float32]:
    return np.where(columns >= 0, values.astype(np.float32)[columns], np.float32(0))


def _gather_panels(words: Any, columns: Any, stream: int, panels: Any) -> None:
    """Fill one plane with every STREAMS-th input, transposed. numba compiles this."""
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
