"""Builds the table of operations, and allocates the activations that pass between them."""

import weakref
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from camshaft.workers.backends.cpu.codegen.host import TILE_WIDTH, padded
from camshaft.workers.backends.cpu.kernels.dispatch import kernel_for
from camshaft.workers.backends.cpu.kernels.operation import OPERATION, Arguments, Header, encode
from camshaft.workers.memory import lazy_zeros

Floats = NDArray[np.float32]

_CACHE_LINE_FLOATS = 16


@dataclass(eq=False)
class Buffer:
    """The memory that will hold an activation tensor when the table runs."""

    memory: Floats  # [max rows, row stride]
    width: int
    only_output_rows: bool
    rows_per_token: int  # more than 1 inside a mixture of experts
    # Its copies in the formats that matrices multiply. They are valid until it is written again.
    rounded: dict[Any, "Buffer"] = field(default_factory=dict)


class Table:
    """The operations recorded so far, and the buffers that they read and write."""

    def __init__(self, max_rows: int) -> None:
        self._max_rows = max_rows
        self.operations: list[tuple[Header, Arguments]] = []
        # While the program for steps with adapters is recorded: `Ops.adaptable_indexes`
        self.adaptable_indexes: dict[int, int] = {}
        self._free_memory: defaultdict[tuple[int, int], list[Floats]] = defaultdict(list)

    def finish(self) -> NDArray[Any]:
        """Encode the operations. They hold raw addresses, so keep this table and the model."""
        rows = bytearray().join(encode(*each) for each in self.operations)
        return np.frombuffer(rows, OPERATION)

    def scratch_floats(self) -> int:
        """Return the most scratch memory that any operation asks of a thread."""
        return max(getattr(arguments, "scratch_floats", 0) for _, arguments in self.operations)

    def buffer(
        self, width: int, only_output_rows: bool = False, rows_per_token: int = 1, max_rows: int = 0
    ) -> Buffer:
        """Allocate a buffer, reusing the memory of one that the model has dropped."""
        # A matrix's last part may write a whole tile past the end. Rows are an odd number of
        # cache lines apart, or those of a power-of-two width would all map to one cache set.
        lines = -(-(padded(width) + TILE_WIDTH) // _CACHE_LINE_FLOATS) | 1
        shape = (max_rows or self._max_rows) * rows_per_token, lines * _CACHE_LINE_FLOATS
        free = self._free_memory[shape]
        memory = free.pop() if free else lazy_zeros(shape, np.float32, huge_pages=True)
        buffer = Buffer(memory, width, only_output_rows, rows_per_token)
        # Operations run in the order recorded, so memory is free once the model lets go of it.
        weakref.finalize(buffer, free.append, memory)
        return buffer

    def like(self, other: Buffer, width: int) -> Buffer:
        """Allocate a buffer with the same rows as `other`."""
        return self.buffer(width, other.only_output_rows, other.rows_per_token)

    def record(
        self,
        kind: int,
        source: Buffer,
        target: Buffer,
        arguments: Arguments = (),
        source_column: int = 0,
        target_column: int = 0,
        joins_stage: bool = False,
    ) -> Buffer:
        """Append an operation that reads and writes from the given columns on. Return `target`."""
        header = Header(
            kind=kind,
            only_output_rows=target.only_output_rows,
            rows_per_token=min(source.rows_per_token, target.rows_per_token),
            max_rows=len(target.memory),
            source=address(source.memory[0, source_column:]),
            source_stride=source.memory.shape[1],
            source_width=source.width,
            target=address(target.memory[0, target_column:]),
            target_stride=target.memory.shape[1],
            target_width=target.width,
            kernel=kernel_for(kind).address,
            joins_stage=joins_stage,
        )
        self.operations.append((header, arguments))
        target.rounded.clear()
        return target


def address(memory: NDArray[Any] | None) -> int:
    return 0 if memory is None else memory.ctypes.data
