"""Cuts linear layers into tasks, and runs those whose weights are floats or int16."""

from typing import NamedTuple

from camshaft.workers.backends.cpu.codegen import amx, compact
from camshaft.workers.backends.cpu.codegen.activation_functions import (
    at_most,
    gelu,
    limited_up,
    soft_cap,
    swish,
)
from camshaft.workers.backends.cpu.codegen.host import (
    HAS_AMX,
    LANES,
    STREAMS,
    TILE_ROWS,
    TILE_WIDTH,
)
from camshaft.workers.backends.cpu.codegen.jit import Pointer, Record, Vector, kernel
from camshaft.workers.backends.cpu.codegen.native import call_native
from camshaft.workers.backends.cpu.codegen.simd import (
    LINE_WORDS,
    floats,
    load,
    splat,
    store,
    touch,
)
from camshaft.workers.backends.cpu.kernels import experts
from camshaft.workers.backends.cpu.kernels.low_rank import LowRank, expand
from camshaft.workers.backends.cpu.kernels.operation import (
    ACTIVATED_LINEAR,
    ADD_LINEAR,
    BFLOAT16,
    CAPPED_LINEAR,
    FLOAT16,
    GATED_LINEAR,
    INT16_PAIRS,
    QUANTIZED,
    source_row,
    target_row,
)
from camshaft.workers.backends.cpu.kernels.threads import (
    TASKS_PER_THREAD,
    are_finished,
    divide_up,
    is_interrupted,
    share,
    tapering_share,
)
from camshaft.workers.backends.cpu.quantized.kernels import Kernels

# A tile's products are at the start of the scratch memory.
PRODUCT_FLOATS = max(TILE_ROWS, amx.ROWS) * TILE_WIDTH
ALL_PANELS = -1  # in place of a task's number, in a chain
_BLOCK_FLOATS = 96 * 1024  # in a row block, which stays in the L2 cache while panels stream by
_AMX_BLOCK_FLOATS = 256 * 1024  # likewise, in the 2 MB that cores with AMX have
_TASK_PRODUCTS = 1 << 25  # multiplications in a task, if there are enough for all threads
_SMALL_TASK_PRODUCTS = TILE_ROWS << 16
_AMX_TASK_PRODUCTS = 1 << 28  # more, because nothing prefetches a task's first panel
_PREFETCH_WORDS = 256
_MOST_WORDS_WHILE_WAITING = 32 * 1024  # to prefetch: a part of the L2 cache
_MIN_TILES = 4  # in a row block
_MIN_UNPACKING_TILES = 24  # likewise, if each row block unpacks the panels anew


class QuantizedMatrix(NamedTuple):
    """The part of a `Matrix` that only quantized weights have."""

    blocks: int = 0  # of 32 inputs
    first_input: int = 0  # the matrix's input that the source's first column is
    order: int = 0  # the address of `Quantized.order`, if there is one
    strip_bytes: int = 0
    codes_start: int = 0
    unpacked_strip_bytes: int = 0
    kernels: Kernels = Kernels(0, 0, 0, 0, 0)


class CompactMatrix(NamedTuple):
    """The part of a `Matrix` that only compact weights have: two more of `tile`'s functions."""

    multiply_and_unpack: int = 0
    multiply_unpacked: int = 0


class AmxMatrix(NamedTuple):
    """The part of a `Matrix` that says how AMX multiplies it. It is all zeros if AMX doesn't."""

    min_rows: int = 0  # with fewer, the vector kernels are faster
    inputs_per_dot: int = 0  # that one instruction takes
    scratch_bytes: int = 0  # for an unpacked panel, and any sums that wait to be written
    # A row of int16 activations begins with this many words, which hold it split into bytes.
    split_words: int = 0
    kernels: amx.AmxKernels = amx.AmxKernels(0, 0)


class Matrix(NamedTuple):
    """Packed weights, as the kernels see them."""

    weights: int
    weight_format: int
    panels: int = 0
    plane_stride: int = 0
    panel_words: int = 0  # in each plane
    multiply: int = 0  # the address of `tile`'s function, unless the weights are quantized
    weight_scales: int = 0  # each output's scale, for int16 weights
    bias: int = 0
    tile_rows: int = TILE_ROWS
    quantized: QuantizedMatrix = QuantizedMatrix()
    compact: CompactMatrix = CompactMatrix()
    amx: AmxMatrix = AmxMatrix()

    @property
    def scratch_floats(self) -> int:
        """Room for a tile's products, and for an unpacked panel."""
        if self.compact.multiply_unpacked:
            return PRODUCT_FLOATS + STREAMS * self.panel_words // compact.ROW_WORDS * TILE_WIDTH
        unpacked_bytes = max(2 * self.quantized.unpacked_strip_bytes, self.amx.scratch_bytes)
        return PRODUCT_FLOATS + unpacked_bytes // 4


class Epilogue(NamedTuple):
    """The constants of what is done to the products before they are stored."""

    residual_scale: float = 0.0  # ADD_LINEAR adds this times the product to the target
    cap: float = 0.0  # CAPPED_LINEAR stores cap * tanh(product / cap)
    # ACTIVATED_LINEAR, GATED_LINEAR and GATE apply the `Activation` with these fields.
    slope: float = 0.0
    cubic: float = 0.0
    is_exact_gelu: bool = False
    limit: float = 0.0


class LinearArguments(NamedTuple):
    matrix: Matrix
    epilogue: Epilogue
    routing: experts.Routing
    low_rank: LowRank = LowRank()

    @property
    def scratch_floats(self) -> int:
        return self.matrix.scratch_floats


class RoundArguments(NamedTuple):
    matrix: Matrix  # the one that will multiply the rounded rows


class GateArguments(NamedTuple):
    epilogue: Epilogue


class Task(NamedTuple):
    """A run of panels times a run of tiles. The tiles cut `rows` rows into `all_tiles` parts."""

    first_panel: int
    end_panel: int
    first_tile: int
    end_tile: int
    all_tiles: int
    first_row: int
    rows: int
    left_panel: int  # the one that gives the target's first columns: not 0 for later experts


@kernel
def is_compact(matrix: Record) -> bool:
    return bool(matrix.compact.multiply_unpacked)


@kernel
def row_words(matrix: Record) -> int:
    """Return the 4-byte words in a row of a panel."""
    if is_compact(matrix):
        return compact.ROW_WORDS
    return LANES if matrix.weight_format in (FLOAT16, BFLOAT16) else TILE_WIDTH


@kernel
def uses_amx(matrix: Record, rows: int) -> bool:
    return bool(HAS_AMX and 0 < matrix.amx.min_rows <= rows)


@kernel
def _count_tiles(matrix: Record, rows: int) -> int:
    return divide_up(rows, amx.ROWS if uses_amx(matrix, rows) else matrix.tile_rows)


@kernel
def _count_row_blocks(op: Record) -> int:
    """Return the number of row blocks: runs of input rows that stay in the L2 cache together."""
    matrix = op.matrix
    if uses_amx(matrix, op.rows):
        words = matrix.amx.split_words or op.source_width
        tiles = max(_AMX_BLOCK_FLOATS // (words * amx.ROWS), _MIN_TILES)
    else:
        unpacks = matrix.weight_format == QUANTIZED or is_compact(matrix)
        min_tiles = _MIN_UNPACKING_TILES if unpacks else _MIN_TILES
        words = op.source_width - matrix.amx.split_words
        tiles = max(_BLOCK_FLOATS // (words * matrix.tile_rows), min_tiles)
    return divide_up(_count_tiles(matrix, op.rows), tiles)


@kernel
def count_linear_tasks(op: Record, threads: int) -> int:
    """Return the number of tasks. Each is a row block, or an expert's rows, by a run of panels."""
    panels = op.matrix.panels
    products_per_row = (op.source_width - op.matrix.amx.split_words) * panels * TILE_WIDTH
    if op.routing.experts:
        most_used = min(op.routing.experts, op.rows)
        products = op.rows * products_per_row // op.routing.experts // most_used
        runs = max(divide_up(4 * threads, most_used), divide_up(products, _TASK_PRODUCTS))
        return int(most_used * min(runs, panels // op.routing.experts))
    row_blocks = _count_row_blocks(op)
    # With less than a tile of rows, the time goes on reading the weights, whatever the rows.
    products = max(op.rows // row_blocks, TILE_ROWS) * products_per_row
    task_products = _AMX_TASK_PRODUCTS if uses_amx(op.matrix, op.rows) else _TASK_PRODUCTS
    runs = 2 * threads * divide_up(products, threads * task_products)
    # A task's first weights come late, so a matrix that is read in a moment isn't cut as finely.
    runs = max(runs, min(products // _SMALL_TASK_PRODUCTS, TASKS_PER_THREAD * threads))
    return row_blocks * int(min(runs, panels))


@kernel
def find_task(op: Record, number: int) -> Task:
    if op.routing.experts:
        panels = op.matrix.panels // op.routing.experts
        runs = op.tasks // min(op.routing.experts, op.rows)
        expert, first_row, rows = experts.find_range(op.routing, number // runs)
        first_panel, end_panel = share(panels if rows else 0, runs, number % runs)
        tiles = _count_tiles(op.matrix, max(rows, 1))
        left = expert * panels
        return Task(left + first_panel, left + end_panel, 0, tiles, tiles, first_row, rows, left)
    row_blocks = _count_row_blocks(op)
    runs = op.tasks // row_blocks
    first_panel, end_panel = tapering_share(op.matrix.panels, runs, number % runs)
    all_tiles = _count_tiles(op.matrix, op.rows)
    first_tile, end_tile = share(all_tiles, row_blocks, number // runs)
    return Task(first_panel, end_panel, first_tile, end_tile, all_tiles, 0, op.rows, 0)


@kernel
def prefetch_while_waiting(op: Record, number: int, pool: int) -> None:
    """Fetch a task's first weights until its inputs are ready, so that the memory is never idle."""
    if op.routing.experts:  # they aren't chosen yet
        return
    matrix = op.matrix
    task = find_task(op, number)
    planes = 2 if matrix.weight_format == QUANTIZED else STREAMS
    start = floats(matrix.weights) + task.first_panel * matrix.panel_words
    words = (task.end_panel - task.first_panel) * matrix.panel_words
    for word in range(0, min(words, _MOST_WORDS_WHILE_WAITING // planes), LINE_WORDS):
        if are_finished(pool, op.stage_start):
            return
        for plane in range(planes):
            touch(start + plane * matrix.plane_stride + word)


@kernel
def can_chain(op: Record) -> bool:
    """Check that AMX multiplies the matrix, and that 256 rows of its inputs stay in the cache."""
    words = op.matrix.amx.split_words or op.source_width
    is_narrow = 256 * words <= _AMX_BLOCK_FLOATS
    return bool(uses_amx(op.matrix, op.rows) and is_narrow and not op.routing.experts)


@kernel
def task_for_rows(op: Record, first: int, end: int) -> Task:
    """Return the task that multiplies these rows by the whole matrix."""
    tiles = _count_tiles(op.matrix, end - first)
    return Task(0, op.matrix.panels, 0, tiles, tiles, first, end - first, 0)


@kernel
def tile_bounds(task: Task, index: int) -> tuple[int, int]:
    first, end = share(task.rows, task.all_tiles, task.first_tile + index)
    return task.first_row + first, task.first_row + end


@kernel
def run_linear_task(op: Record, task: Task, scratch: Pointer, interrupt: tuple[int, int]) -> None:
    tiles = task.end_tile - task.first_tile
    words = row_words(op.matrix)
    apart = op.matrix.plane_stride
    activations = floats(op.source) + op.matrix.amx.split_words
    depth = op.source_width - op.matrix.amx.split_words
    if op.matrix.weight_format == INT16_PAIRS:
        depth -= 1  # the row's last word is its scale
    turns = divide_up(depth, STREAMS)
    step = divide_up(words, tiles)  # the words that a tile prefetches in each turn
    skip = 0  # a mask of the turns that don't prefetch: see `tile`
    while 2 * (skip + 1) * step <= max(words, LINE_WORDS):  # once for each line is enough
        skip = 2 * skip + 1
    unpacking = op.matrix.compact
    unpacks = tiles > 1 and is_compact(op.matrix)
    unpacked = scratch + PRODUCT_FLOATS

    for panel in range(task.first_panel, task.end_panel):
        if is_interrupted(interrupt):
            return
        weights = floats(op.matrix.weights) + panel * turns * words
        for index in range(tiles):
            # A lone tile fetches a little way ahead. Several each fetch a part of the next panel.
            part = turns * (words + min(index * step, words - step))
            ahead = weights + (part if tiles > 1 else _PREFETCH_WORDS), step, skip
            first, end = tile_bounds(task, index)
            source = activations + first * op.source_stride, op.source_stride
            multiply = op.matrix.multiply
            if unpacks:
                multiply = unpacking.multiply_unpacked if index else unpacking.multiply_and_unpack
            right = weights, apart
            call_native(multiply, end - first, depth, *source, *right, scratch, *ahead, unpacked)
            write_tile(op, task, panel, first, end, scratch)


@kernel
def _activate(epilogue: Record, x: Vector) -> Vector:
    if epilogue.is_exact_gelu:
        return gelu(x)
    return swish(x, splat(epilogue.slope), splat(epilogue.cubic))


@kernel
def _gate(epilogue: Record, gate: Vector, up: Vector) -> Vector:
    if epilogue.limit:
        gate = at_most(gate, splat(epilogue.limit))
        up = limited_up(up, splat(epilogue.limit))
    return _activate(epilogue, gate) * up


@kernel
def _cap(cap: float, x: Vector) -> Vector:
    return soft_cap(x, splat(cap), splat(2 / cap))


@kernel
def find_target(op: Record, task: Task, panel: int, row: int) -> Pointer:
    """Return the place of a row's first output from a panel."""
    outputs = LANES if op.kind == GATED_LINEAR else TILE_WIDTH
    return target_row(op, row) + (panel - task.left_panel) * outputs


@kernel
def write_tile(op: Record, task: Task, panel: int, first: int, end: int, products: Pointer) -> None:
    """Apply the scales, the bias and the epilogue to a tile's products, and store them."""
    # Fields are read before the loop, because LLVM must assume that any store may change them.
    kind = op.kind
    is_int16 = op.matrix.weight_format == INT16_PAIRS
    row_scales = floats(op.source) + (op.source_width - 1)
    source_stride = op.source_stride
    scales = floats(op.matrix.weight_scales) + panel * TILE_WIDTH
    has_bias = op.matrix.bias != 0
    has_adapters = op.low_rank.rows != 0
    bias = floats(op.matrix.bias) + panel * TILE_WIDTH
    residual_scale = splat(op.epilogue.residual_scale)
    targets = find_target(op, task, panel, 0)
    target_stride = op.target_stride
    for row in range(first, end):
        product = products + (row - first) * TILE_WIDTH
        low = load(product)
        high = load(product + LANES)
        if is_int16:
            row_scale = splat(row_scales[row * source_stride])
            low = low * row_scale * load(scales)
            high = high * row_scale * load(scales + LANES)
        if has_bias:
            low = low + load(bias)
            high = high + load(bias + LANES)
        if has_adapters:
            low, high = expand(op.low_rank, row, panel, low, high)
        target = targets + row * target_stride
        if kind == GATED_LINEAR:
            store(target, _gate(op.epilogue, low, high))
            continue
        if kind == ADD_LINEAR:
            low = load(target) + residual_scale * low
            high = load(target + LANES) + residual_scale * high
        elif kind == CAPPED_LINEAR:
            low = _cap(op.epilogue.cap, low)
            high = _cap(op.epilogue.cap, high)
        elif kind == ACTIVATED_LINEAR and op.epilogue.is_exact_gelu:
            low = gelu(low)  # with no branch between the two, their instructions interleave
            high = gelu(high)
        elif kind == ACTIVATED_LINEAR:
            low = _activate(op.epilogue, low)
            high = _activate(op.epilogue, high)
        store(target, low)
        store(target + LANES, high)


@kernel
def gate_row(op: Record, row: int) -> None:
    """Compute activation(gate) * up, for matrices of two types, which can't share panels."""
    gates = source_row(op, row)
    ups = gates + op.target_width
    target = target_row(op, row)
    for column in range(0, op.target_width, LANES):
        store(target + column, _gate(op.epilogue, load(gates + column), load(ups + column)))
