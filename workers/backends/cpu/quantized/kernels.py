"""Compiles the functions for a layout. Only the layouts that a model has are ever compiled."""

from functools import cache
from typing import NamedTuple

from camshaft.workers.backends.cpu.codegen.native import Function, compile_functions
from camshaft.workers.backends.cpu.quantized import activations, strips, tile
from camshaft.workers.backends.cpu.quantized.layout import LINE_BYTES, Layout

# With this many tiles of rows, it pays to decode a panel once for all of them.
TILES_TO_UNPACK = 3


class Kernels(NamedTuple):
    """The addresses of one layout's native functions."""

    quantize: int
    multiply: int
    unpack: int
    multiply_unpacked: int
    read_output: int


@cache
def kernels_for(layout: Layout) -> Kernels:
    count = len(tile.Arguments._fields)
    blocks = 256  # so many that the strip's alignment makes no difference
    lines = -(-layout.strip_bytes(blocks) // (blocks * LINE_BYTES))
    shared_lines = -(-lines // TILES_TO_UNPACK)  # the tiles each prefetch a part of the next panel
    functions = [
        Function(activations.emit_quantize, (layout,), 3),
        Function(tile.emit_multiply, (layout, lines), count),
        Function(strips.emit_unpack, (layout,), 3),
        Function(tile.emit_multiply, (layout.unpacked(), shared_lines), count),
        Function(strips.emit_read_output, (layout,), 4),
    ]
    return Kernels(*compile_functions(repr(layout), functions))
