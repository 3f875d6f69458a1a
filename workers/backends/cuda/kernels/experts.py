"""Multiplies rows by the matrices of the experts that they have chosen."""

import triton
import triton.language as tl


@triton.jit
def multiply_by_experts(
    source: tl.tensor,
    weights: tl.tensor,  # [experts, OUTPUTS, INPUTS]
    target: tl.tensor,  # [choices, OUTPUTS]
    order: tl.tensor,  # the choices, sorted by expert. Choice n is of token n // chosen
    tile_experts: tl.tensor,
    tile_starts: tl.tensor,  # in `order`
    tile_ends: tl.tensor,
    CHOICES_IN_ROW: tl.constexpr,  # of the source
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Grid: tiles of one expert's choices, blocks of columns. Spare tiles are empty."""
    tile, columns = tl.program_id(0), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    first, end = tl.load(tile_starts + tile), tl.load(tile_ends + tile)
    if first < end:
        is_real, is_output = first + tl.arange(0, ROWS) < end, columns < OUTPUTS
        choices = tl.load(order + first + tl.arange(0, ROWS), is_real, 0)
        rows = source + (choices // CHOICES_IN_ROW * INPUTS)[:, None]
        matrix = weights + ((tl.load(tile_experts + tile) * OUTPUTS + columns) * INPUTS)[None, :]
        sums = tl.zeros([ROWS, COLUMNS], tl.float32)
        for start in range(0, INPUTS, DEPTH):
            inputs = start + tl.arange(0, DEPTH)
            x = tl.load(rows + inputs[None, :], is_real[:, None] & (inputs < INPUTS)[None, :], 0.0)
            inside = (inputs < INPUTS)[:, None] & is_output[None, :]
            sums = tl.dot(
                x, tl.load(matrix + inputs[:, None], inside, 0.0), sums, input_precision="ieee"
            )
        places = choices[:, None] * OUTPUTS + columns[None, :]
        tl.store(target + places, sums, is_real[:, None] & is_output[None, :])
