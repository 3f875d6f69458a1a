"""Intel's AMX instructions as LLVM IR.

AMX has eight *tile registers*. One instruction multiplies 16 rows of up to 64 bytes by 16 columns,
and adds the products to 16 x 16 int32 sums. Integer sums are exact in any order, so the results
have the same bits as VNNI's.

Weights stay packed as the vector kernels read them. For each format, `AmxKernels.unpack` copies one
panel into scratch memory in the form that AMX loads, and `multiply` then uses it for many rows.
"""

from typing import Any, NamedTuple

from llvmlite import binding, ir

from camshaft.workers.backends.cpu.codegen.jit import instruction
from camshaft.workers.backends.cpu.codegen.native import (
    at,
    store_at,
)
from camshaft.workers.backends.cpu.codegen.registers import allocate, rolled_loop, variable
from camshaft.workers.backends.cpu.codegen.simd import I64, INTS, emit_prefetch

ROWS = 16  # in a tile register
ROW_BYTES = 64
TILE_BYTES = ROWS * ROW_BYTES
# The registers that `configure` shapes for sums, for activations and for weights
SUMS = 0, 1, 2, 3
LEFT = 4, 5
RIGHT = 6, 7


class AmxKernels(NamedTuple):
    """The addresses of one weight format's native functions."""

    unpack: int  # takes (depth, panel, plane_bytes, unpacked)
    multiply: int  # takes `Arguments`


class Arguments(NamedTuple):
    """The arguments of `AmxKernels.multiply`, which always multiplies ROWS rows."""

    depth: Any  # the matrix's inputs, in int16 pairs or in quantized blocks
    source: Any
    source_stride: Any  # in words
    unpacked: Any
    target: Any  # in scratch memory, for `write_tile` or for the next call
    # This call prefetches `prefetch_bytes` of each plane, beginning with `prefetch` in the first.
    prefetch: Any
    prefetch_bytes: Any
    plane_bytes: Any


def _assemble(builder: Any, text: str, *values: Any) -> None:
    """Emit inline assembly. LLVM doesn't track the tile registers, so it must keep the order."""
    binding.initialize_native_asmparser()
    kind = ir.FunctionType(ir.VoidType(), [value.type for value in values])
    builder.asm(kind, text, ",".join(["r"] * len(values) + ["~{memory}"]), values, True)


@instruction("none(int64)")
def configure(builder: Any, inputs: Any) -> None:
    """Shape this thread's tile registers for products over `inputs` bytes at a time."""
    config = allocate(builder, INTS)
    store_at(builder, config, INTS([1] + [0] * 15))  # palette 1
    quads = builder.udiv(inputs, I64(4))
    for registers, rows, width in (
        (SUMS, I64(ROWS), I64(ROW_BYTES)),
        (LEFT, I64(ROWS), inputs),
        (RIGHT, quads, I64(ROW_BYTES)),
    ):
        for tile in registers:
            store_at(
                builder, at(builder, config, 16 + 2 * tile), builder.trunc(width, ir.IntType(16))
            )
            store_at(builder, at(builder, config, 48 + tile), builder.trunc(rows, ir.IntType(8)))
    _assemble(builder, "ldtilecfg ($0)", config)


@instruction("none()")
def release(builder: Any) -> None:
    """Clear the tile registers, so that context switches needn't save their 8 KB."""
    _assemble(builder, "tilerelease")


def emit_zero(builder: Any, tile: int) -> None:
    _assemble(builder, f"tilezero %tmm{tile}")


def emit_load_left(builder: Any, tile: int, place: Any, stride_bytes: Any) -> None:
    """Load activations, with the hint that leaves the L1 cache to the weights."""
    _assemble(builder, f"tileloaddt1 ($0,$1,1), %tmm{tile}", place, stride_bytes)


def emit_load_right(builder: Any, tile: int, place: Any) -> None:
    _assemble(builder, f"tileloadd ($0,$1,1), %tmm{tile}", place, I64(ROW_BYTES))


def emit_store_sums(builder: Any, tile: int, place: Any) -> None:
    _assemble(builder, f"tilestored %tmm{tile}, ($0,$1,1)", place, I64(ROW_BYTES))


def emit_dot(builder: Any, signs: str, sums: int, left: int, right: int) -> None:
    """Add `left @ right` to `sums`. `signs` has an s (signed) or a u for each of the two."""
    _assemble(builder, f"tdpb{signs}d %tmm{right}, %tmm{left}, %tmm{sums}")


def emit_gap(builder: Any) -> None:
    """Space out two tile instructions.

    While the core's other hyperthread is busy, that makes a loop of nothing else a third faster on
    Emerald Rapids. While it is idle, it costs nothing.
    """
    _assemble(builder, "nop;" * 10)


def allocate_sums(builder: Any) -> Any:
    """Return stack memory for one register of sums, aligned to cache lines."""
    with builder.goto_entry_block():
        memory = builder.alloca(ir.ArrayType(INTS, ROWS))
    memory.align = ROW_BYTES
    return memory


class Prefetcher:
    """Spreads a call's share of the next panel's prefetches over `parts` loop iterations."""

    def __init__(self, builder: Any, given: Arguments, planes: int, parts: Any) -> None:
        self._builder = builder
        self._starts = [at(builder, given.prefetch, (given.plane_bytes, n)) for n in range(planes)]
        lines = builder.udiv(given.prefetch_bytes, builder.mul(parts, I64(ROW_BYTES)))
        self._lines = builder.add(lines, I64(1))
        spacing = builder.udiv(given.prefetch_bytes, builder.mul(parts, self._lines))
        self._spacing = builder.add(spacing, I64(1))
        self._offset = variable(builder, I64(0))

    def emit_part(self) -> None:
        builder = self._builder
        with rolled_loop(builder, self._lines):
            offset = builder.load(self._offset)
            for start in self._starts:
                emit_prefetch(builder, builder.gep(start, [offset]))
            builder.store(builder.add(offset, self._spacing), self._offset)
