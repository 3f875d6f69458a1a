"""Lays a weight matrix out in the order in which the matrix multiplication kernels read it.

A *panel* holds TILE_WIDTH outputs for every input. Its rows go round-robin to STREAMS *planes*,
which a linear layer reads front to back, all at the same time. Padding is zeros. A row holds one
input, or two side by side where one instruction multiplies both: in int16, and in bfloat16 pairs.
Quantized matrices have two planes instead, one for each strip of a panel (`quantized/layout.py`).
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Annotated, Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from camshaft.workers.backends.cpu import rounding
from camshaft.workers.backends.cpu.arithmetic import Arithmetic
from camshaft.workers.backends.cpu.codegen import compact
from camshaft.workers.backends.cpu.codegen.entries import Array, Entry
from camshaft.workers.backends.cpu.codegen.host import (
    COMPACTS_WEIGHTS,
    LANES,
    STREAMS,
    TILE_WIDTH,
    padded,
)
from camshaft.workers.backends.cpu.codegen.jit import kernel
from camshaft.workers.backends.cpu.kernels.operation import (
    BFLOAT16,
    BFLOAT16_PAIRS,
    FLOAT16,
    FLOAT32,
    INT16_PAIRS,
    QUANTIZED,
)
from camshaft.workers.backends.cpu.quantized.layout import BLOCK, Layout
from camshaft.workers.backends.cpu.quantized.packing import layout_for
from camshaft.workers.backends.cpu.quantized.repacking import strip_writer
from camshaft.workers.memory import lazy_zeros
from camshaft.workers.weights.matrices import Quantized, Stored, Weight, count_inputs, stack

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
    columns: Columns | None = None  # numbered through the whole matrix
    is_compact: bool = False  # int16 weights in 12 bits: see `compact`
    # The rest is set only for quantized weights.
    layout: Layout | None = None
    blocks: int = 0  # the length of a strip, in runs of BLOCK inputs
    first_input: int = 0  # where this rank's slice begins in a strip
    order: NDArray[np.int32] | None = None  # see `Quantized`


@dataclass(frozen=True)
class PackedMatrix:
    parts: list[Panels]
    inputs: int

    @property
    def outputs(self) -> int:
        return sum(part.outputs for part in self.parts)


class Packer:
    """Packs matrices one after another into large arenas, which can use huge pages."""

    def __init__(self, arithmetic: Arithmetic, threads: int = 1) -> None:
        self._thread_count = threads
        self._threads = ThreadPoolExecutor(threads)  # numpy and the kernels release the GIL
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
            rows = sum(map(len, weight)) if isinstance(weight, list) else len(weight)
            outputs, columns = _choose_columns(rows, is_gated and len(joined) == 1, experts)
            if isinstance(weight, list):
                panels = self._pack_quantized(weight, columns, outputs)
            else:
                panels = self._pack_floats(weight, columns, outputs)
            if bias is not None:
                panels = replace(panels, bias=_by_column(bias[first_output:], columns))
            packed.append(
                replace(panels, columns=np.where(columns < 0, -1, columns + first_output))
            )
            first_output += rows
        return PackedMatrix(packed, count_inputs(parts[0]))

    def pack_vector(self, vector: Weight) -> NDArray[np.float32]:
        """Copy a vector into the arena too. On a page of its own, it would cost a TLB miss."""
        words = padded(len(vector)) + TILE_WIDTH  # kernels read past the end
        memory = self._take(4 * words).view(np.float32)[: len(vector)]
        memory[:] = vector
        return memory

    def _join_like_types(self, parts: list[Stored]) -> list[Weight | list[Quantized]]:
        """Join neighbouring floats. Quantized parts of one type are only listed, to save a copy."""

        def kept_encoding(part: Stored) -> object:
            if isinstance(part, Quantized) and not self._arithmetic.expands_quantized:
                return part.encoding
            return None

        joined: list[Weight | list[Quantized]] = []
        for encoding, alike in groupby(parts, kept_encoding):
            run = list(alike)
            if encoding:
                joined.append([part for part in run if isinstance(part, Quantized)])
            elif self._arithmetic.linear == "int8":
                joined.append([rounding.to_int8(stack([part]), self._in_parallel) for part in run])
            else:
                joined.append(stack(run))
        return joined

    def _in_parallel(self, work: Callable[[slice], None], count: int) -> None:
        """Call `work` with a slice of range(count) on each thread."""
        size = -(-count // self._thread_count)
        list(self._threads.map(work, [slice(n, n + size) for n in range(0, count, size)]))

    def _pack_quantized(self, parts: list[Quantized], columns: Columns, outputs: int) -> Panels:
        layout = layout_for(parts[0].scheme)
        blocks = parts[0].stored_inputs // BLOCK
        planes = self._allocate(2, len(columns), layout.strip_bytes(blocks))
        write = strip_writer(parts)

        def fill(panels: slice) -> None:
            for rows, plane in zip(np.hsplit(columns[panels], 2), planes, strict=True):
                write(rows, plane[panels])

        self._in_parallel(fill, len(columns))
        first = parts[0].inputs.start
        return Panels(
            planes,
            QUANTIZED,
            outputs,
            layout=layout,
            blocks=blocks,
            first_input=first,
            order=parts[0].order,
        )

    def _pack_floats(self, weight: Weight, columns: Columns, outputs: int) -> Panels:
        depth = weight.shape[1]
        weight_format = _FORMATS[weight.dtype]
        scales = None
        is_compact = False
        if self._arithmetic.linear == "int16":
            is_compact = COMPACTS_WEIGHTS and weight_format == BFLOAT16
            weight_format = INT16_PAIRS
            weight, row_scales = rounding.to_int16(weight, self._in_parallel, is_compact)
            scales = _by_column(row_scales, columns)
        elif self._arithmetic.linear == "bfloat16" and weight_format == BFLOAT16:
            weight_format = BFLOAT16_PAIRS
            weight = np.pad(weight, [(0, 0), (0, 1)]) if depth % 2 else weight
        if weight_format in (INT16_PAIRS, BFLOAT16_PAIRS):
            weight = weight.view(np.uint32)
            depth = -(-depth // 2)
        order = columns[:, _INTERLEAVED].copy() if weight_format == BFLOAT16 else columns
        turns = -(-depth // STREAMS)  # a panel's rows in each plane
        row_bytes = 4 * compact.ROW_WORDS if is_compact else TILE_WIDTH * weight.itemsize
        planes = self._allocate(STREAMS, len(columns), turns * row_bytes)
        rows = np.ascontiguousarray(weight).view(np.uint8)

        def fill(panels: slice) -> None:
            spare = np.empty((int(is_compact), turns * TILE_WIDTH * weight.itemsize), np.uint8)
            for stream, plane in enumerate(planes):
                part = _Plane(rows, order[panels], plane[panels], spare)
                _gather_plane(part, stream, weight.itemsize)

        self._in_parallel(fill, len(columns))
        return Panels(planes, weight_format, outputs, scales=scales, is_compact=is_compact)

    def _allocate(self, planes: int, panels: int, panel_bytes: int) -> NDArray[np.uint8]:
        """Allocate planes that start at different page offsets, and so use different cache sets."""
        size = panels * panel_bytes
        stride = size + (_PAGE_BYTES // STREAMS - size) % _PAGE_BYTES
        taken = self._take(planes * stride)
        return taken.reshape(planes, stride)[:, :size].reshape(planes, panels, panel_bytes)

    def _take(self, size: int) -> NDArray[np.uint8]:
        if size > len(self._arena):
            self._arena = lazy_zeros((max(size, _ARENA_BYTES),), np.uint8, huge_pages=True)
        taken = self._arena[:size]
        self._arena = self._arena[size:]
        return taken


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


class _Plane(NamedTuple):
    rows: Annotated[Array, np.uint8, 2]
    columns: Annotated[Array, np.int64, 2]
    panels: Annotated[Array, np.uint8, 2]
    spare: Annotated[Array, np.uint8, 2]  # a panel of int16 to compress. Empty unless compact


@Entry
def _gather_plane(plane: _Plane, stream: int, item_bytes: int) -> None:
    rows, columns, panels, spare = plane
    if len(spare):
        for panel in range(len(panels)):
            spare[:] = 0
            own = columns[panel : panel + 1]
            _gather_panels(rows.view(np.uint32), own, stream, spare.view(np.uint32))
            compact.compress(spare[0], panels[panel])
    elif item_bytes == 2:
        _gather_panels(rows.view(np.uint16), columns, stream, panels.view(np.uint16))
    else:
        _gather_panels(rows.view(np.uint32), columns, stream, panels.view(np.uint32))


@kernel
def _gather_panels(words: Any, columns: Any, stream: int, panels: Any) -> None:
    """Fill one plane with every STREAMS-th input, transposed."""
    turns = min(panels.shape[1] // TILE_WIDTH, (words.shape[1] - stream + STREAMS - 1) // STREAMS)
    for panel in range(len(columns)):
        for first in range(0, turns, 64):  # as much of the panel as stays in the L1 cache
            for column in range(TILE_WIDTH):
                row = columns[panel, column]
                if row < 0:
                    continue
                source = words[row, STREAMS * first + stream :: STREAMS]
                target = panels[panel, first * TILE_WIDTH + column :: TILE_WIDTH]
                for turn in range(min(64, turns - first)):
                    target[turn] = source[turn]
