"""Builds the table of operations, and finds memory for the activations that pass between them."""

import weakref
from collections import defaultdict
from typing import Any

import numpy as np
from numpy.typing import NDArray

from camshaft.workers.backends.cpu.codegen.host import TILE_WIDTH, padded
from camshaft.workers.backends.cpu.kernels.operation import OPERATION
from camshaft.workers.memory import lazy_zeros

Floats = NDArray[np.float32]

_CACHE_LINE_FLOATS = 16


class Buffer:
    """Where some activations will be when the table runs."""

    def __init__(self, memory: Floats, width: int, only_output_rows: bool, copies: int) -> None:
        self.memory, self.width, self.only_output_rows = memory, width, only_output_rows
        self.copies = copies  # rows for each token: more than 1 among experts
        self.rounded: dict[Any, Buffer] = {}  # its forms for matrices, until it is written again


class Table:
    def __init__(self, max_rows: int) -> None:
        self._max_rows = max_rows
        self.operations: list[dict[str, float]] = []
        self._spare: defaultdict[tuple[int, int], list[Floats]] = defaultdict(list)

    def finish(self) -> NDArray[Any]:
        """It holds bare addresses, so this object and the model must outlive it."""
        names = OPERATION.names or ()
        rows = [tuple(fields.get(name, 0) for name in names) for fields in self.operations]
        return np.array(rows, OPERATION)

    def buffer(
        self, width: int, only_output_rows: bool = False, copies: int = 1, max_rows: int = 0
    ) -> Buffer:
        # A matrix's last part may write a whole tile past the end. And rows are an odd number of
        # cache lines apart, or those of a power-of-two width would share one cache set.
        lines = -(-(padded(width) + TILE_WIDTH) // _CACHE_LINE_FLOATS) | 1
        shape = (max_rows or self._max_rows) * copies, lines * _CACHE_LINE_FLOATS
        spare = self._spare[shape]
        memory = spare.pop() if spare else lazy_zeros(shape, np.float32, huge_pages=True)
        buffer = Buffer(memory, width, only_output_rows, copies)
        # Operations run in the order recorded, so memory is free once the model lets go of it.
        weakref.finalize(buffer, spare.append, memory)
        return buffer

    def like(self, rows: Buffer, width: int) -> Buffer:
        return self.buffer(width, rows.only_output_rows, rows.copies)

    def record(self, kind: int, source: Buffer, target: Buffer, **fields: float) -> Buffer:
        fields.update(kind=kind, only_output_rows=target.only_output_rows)
        fields.update(max_rows=len(target.memory), rows_for_token=min(source.copies, target.copies))
        for role, buffer in (("source", source), ("target", target)):
            fields[role] = buffer.memory.ctypes.data
            fields[f"{role}_stride"] = buffer.memory.shape[1]
            fields[f"{role}_width"] = buffer.width
        self.operations.append(fields)
        target.rounded.clear()
        return target


def address(memory: Floats | None) -> int:
    return 0 if memory is None else memory.ctypes.data
