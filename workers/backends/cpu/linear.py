"""Linear layers and the embedding, over packed panels."""

from camshaft.workers.backends.cpu import tile
from camshaft.workers.backends.cpu.host import LANES, TILE_ROWS, TILE_WIDTH
from camshaft.workers.backends.cpu.operation import (
    ACTIVATED_LINEAR,
    ADD_LINEAR,
    BFLOAT16,
    FLOAT16,
    FLOAT32,
    GATED_LINEAR,
)
from camshaft.workers.backends.cpu.simd import (
    Pointer,
    Record,
    Vector,
    exp,
    floats,
    kernel,
    load,
    splat,
    store,
)
from camshaft.workers.backends.cpu.threads import divide_up, share

_BLOCK_FLOATS = 96 * 1024  # a block of input rows stays in the L2 cache while panels stream by
_TASK_PRODUCTS = 1 << 23  # multiplications in a task, where there are enough to go round
_PREFETCH_WORDS = 768


@kernel
def _words_per_input(op: Record) -> int:
    """The 4-byte words that one input's weights take in a panel."""
    return TILE_WIDTH if op.weight_format == FLOAT32 else LANES


@kernel
def _row_blocks(op: Record) -> int:
    tiles_in_block = max(_BLOCK_FLOATS // (op.source_width * TILE_ROWS), 4)
    return divide_up(op.rows, tiles_in_block * TILE_ROWS)


@kernel
def count_linear_tasks(op: Record, threads: int) -> int:
    """A task is a block of rows times a run of panels."""
    blocks = _row_blocks(op)
    # Below a tile of rows the time goes on reading the weights, whatever the rows.
    products = max(op.rows // blocks, TILE_ROWS) * op.source_width * op.panels * TILE_WIDTH
    runs = threads * divide_up(products, threads * _TASK_PRODUCTS)
    return blocks * int(min(runs, op.panels))


@kernel
def run_linear_task(op: Record, task: int, scratch: Pointer) -> None:
    blocks = _row_blocks(op)
    runs = op.tasks // blocks
    first_panel, end_panel = share(op.panels, runs, task % runs)
    all_tiles = divide_up(op.rows, TILE_ROWS)
    first_tile, end_tile = share(all_tiles, blocks, task // runs)
    tiles, depth, words = end_tile - first_tile, op.source_width, _words_per_input(op)
    step = divide_up(words, tiles)

    for panel in range(first_panel, end_panel):
        weights = floats(op.weights) + panel * depth * words
        narrow, wide = (
            (weights, weights + LANES // 2, LANES),
            (weights, weights + LANES, TILE_WIDTH),
        )
        products = scratch, TILE_WIDTH
        for index in range(tiles):
            # Fetch a little way ahead, while each tile also fetches its part of the next panel.
            near = weights + _PREFETCH_WORDS, words
            part = weights + depth * (words + min(index * step, words - step)), step
            ahead = near, (part if tiles > 1 else (near[0] + words // 2, words))
            first, end = share(op.rows, all_tiles, first_tile + index)
            source = floats(op.source) + first * op.source_stride, op.source_stride
            if op.weight_format == BFLOAT16:
                tile.multiply_bfloat16(end - first, depth, source, narrow, products, ahead, False)
            elif op.weight_format == FLOAT16:
                tile.multiply_float16(end - first, depth, source, narrow, products, ahead, False)
            else:
                tile.multiply_float32(end - first, depth, source, wide, products, ahead, False)
            _write_tile(op, panel, first, end, scratch)


@kernel
def _activate(op: Record, x: Vector) -> Vector:
    return x / (splat(1) + exp(x * (splat(-op.scale) - splat(op.cubic) * x * x)))


@kernel
def _write_tile(op: Record, panel: int, first: int, end: int, products: Pointer) -> None:
    for row in range(first, end):
        product = products + (row - first) * TILE_WIDTH
        low, high = load(product), load(product + LANES)
        if op.bias:
            bias = floats(op.bias) + panel * TILE_WIDTH
            low, high = low + load(bias), high + load(bias + LANES)
        target = floats(op.target) + row * op.target_stride
        if op.kind == GATED_LINEAR:
            store(target + panel * LANES, _activate(op, low) * high)
            continue
        target = target + panel * TILE_WIDTH
        if op.kind == ADD_LINEAR:
            low, high = load(target) + low, load(target + LANES) + high
        elif op.kind == ACTIVATED_LINEAR:
            low, high = _activate(op, low), _activate(op, high)
        store(target, low)
        store(target + LANES, high)


@kernel
def embed_row(op: Record, row: int, token: int, scratch: Pointer) -> None:
    """Read a token's column out of its panel, so that a tied head needs no second copy."""
    words, target = _words_per_input(op), floats(op.target) + row * op.target_stride
    if not op.first_token <= token < op.end_token:
        for k in range(op.target_width):
            target[k] = 0
        return
    token -= op.first_token
    panel = floats(op.weights) + token // TILE_WIDTH * op.target_width * words
    for k in range(op.target_width):
        halves = panel + k * words, panel + k * words + words // 2
        if op.weight_format == BFLOAT16:
            low, high = tile.read_bfloat16(halves[0], halves[1])
        elif op.weight_format == FLOAT16:
            low, high = tile.read_float16(halves[0], halves[1])
        else:
            low, high = tile.read_float32(halves[0], halves[1])
        store(scratch, low)
        store(scratch + LANES, high)
        target[k] = scratch[token % TILE_WIDTH] * op.scale
