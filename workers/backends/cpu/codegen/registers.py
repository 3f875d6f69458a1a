"""Pieces of LLVM IR that keep a tight loop's values in registers.

A tile uses nearly every register and every load that a core has, so one spilled value slows it.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from llvmlite import ir

from camshaft.workers.backends.cpu.codegen.host import VECTOR_IS_ONE_REGISTER
from camshaft.workers.backends.cpu.codegen.simd import BYTE_POINTER, F32, I64, emit_splat

# Rows 0 to 5 as (strides, times). An x86 address can add 1, 2 or 4 times a register for nothing.
_ROW_OFFSETS = (1, 0), (1, 1), (1, 2), (3, 1), (1, 4), (5, 1)


def allocate(builder: Any, kind: Any) -> Any:
    """Make room on the stack. In the function's first block, LLVM can turn it into a register."""
    block = builder.block
    builder.position_at_start(builder.function.entry_basic_block)
    place = builder.alloca(kind)
    builder.position_at_end(block)
    return place


def variable(builder: Any, value: Any) -> Any:
    builder.store(value, place := allocate(builder, value.type))
    return place


@contextmanager
def rolled_loop(builder: Any, stop: Any) -> Iterator[Any]:
    """Emit a loop from 0 to `stop` that LLVM must not unroll, because pointers would spill."""
    before = builder.block
    body = builder.append_basic_block("turn")
    after = builder.append_basic_block("after")
    builder.cbranch(builder.icmp_signed("<", I64(0), stop), body, after)
    builder.position_at_end(body)
    index = builder.phi(I64)
    yield index
    following = builder.add(index, I64(1))
    index.add_incoming(I64(0), before)
    index.add_incoming(following, builder.block)
    branch = builder.cbranch(builder.icmp_signed("<", following, stop), body, after)
    module = builder.module
    # A loop's metadata must begin with a reference to itself.
    hints = ir.MDValue(module, [], name=str(len(module.metadata)))
    hints.operands = hints, module.add_metadata(["llvm.loop.unroll.disable"])
    branch.set_metadata("llvm.loop", hints)
    builder.position_at_end(after)


def each_row_count(builder: Any, rows: Any, most: int) -> Iterator[int]:
    """Emit a switch on `rows`. It yields 1 to `most`, each with the builder placed in that case."""
    done = builder.append_basic_block("tile_done")
    switch = builder.switch(rows, done)
    for count in range(1, most + 1):
        case = builder.append_basic_block(f"tile_of_{count}")
        switch.add_case(I64(count), case)
        builder.position_at_end(case)
        yield count
        builder.branch(done)
    builder.position_at_end(done)


def interleave(builder: Any, emitters: list[Callable[[], None]]) -> None:
    """Call functions that emit independent code with no branches, and mix their code evenly."""
    instructions = builder.block.instructions
    start = len(instructions)
    progress = []
    for emit in emitters:
        before = len(instructions)
        emit()
        count = len(instructions) - before
        progress += [index / count for index in range(count)]
    order = sorted(range(len(progress)), key=progress.__getitem__)
    instructions[start:] = [instructions[start + index] for index in order]


def in_order(builder: Any, vector: Any) -> Any:
    """Make LLVM compute `vector` at this point.

    Otherwise it hoists later loads above the computation, and runs out of registers.
    """
    if not VECTOR_IS_ONE_REGISTER:
        return vector
    kind = ir.FunctionType(vector.type, [vector.type])
    return builder.asm(kind, "", "=v,0,~{memory}", [vector], True)


def opaque(builder: Any, value: Any) -> Any:
    """Hide how `value` was computed, so that LLVM keeps it in a register.

    Otherwise it recomputes the value in every iteration of the loop.
    """
    return builder.asm(ir.FunctionType(value.type, [value.type]), "", "=r,0", [value], False)


class RowWalker:
    """Walks along several rows of 4-byte words at once, with one pointer for every six rows."""

    def __init__(self, builder: Any, start: Any, stride: Any, rows: int) -> None:
        self._builder = builder
        self._bytes = {n: opaque(builder, builder.mul(stride, I64(4 * n))) for n in (1, 3, 5)}
        self._cursors = [
            variable(builder, builder.gep(start, [builder.mul(stride, I64(row))]))
            for row in range(0, rows, len(_ROW_OFFSETS))
        ]

    def at(self, row: int, column: int = 0) -> Any:
        builder = self._builder
        cursor, place = divmod(row, len(_ROW_OFFSETS))
        strides, times = _ROW_OFFSETS[place]
        base = builder.bitcast(builder.load(self._cursors[cursor]), BYTE_POINTER)
        start = builder.gep(base, [builder.mul(self._bytes[strides], I64(times))])
        return builder.gep(builder.bitcast(start, F32.as_pointer()), [I64(column)])

    def broadcast(self, row: int, column: int) -> Any:
        """Load one word into every lane of a vector."""
        return emit_splat(self._builder, self._builder.load(self.at(row, column)))

    def advance(self, columns: Any) -> None:
        builder = self._builder
        for cursor in self._cursors:
            builder.store(opaque(builder, builder.gep(builder.load(cursor), [columns])), cursor)
