"""Matrix multiplication, of floats or of the quantized rows that `cuda/packing.py` describes.

Each output has one accumulator, which goes through the inputs in order. So for a given shape of
tile, a row's result doesn't depend on the other rows.
"""

import triton
import triton.language as tl


@triton.jit
def _read_bits(
    rows: tl.tensor, start: tl.tensor, WIDTH: tl.constexpr, RUN: tl.constexpr
) -> tl.tensor:
    BYTES: tl.constexpr = RUN * WIDTH // 8
    packed = tl.load(rows + start // RUN * BYTES + tl.arange(0, BYTES)[None, :]).to(tl.int32)
    shifts = tl.arange(0, 8 // WIDTH) * WIDTH
    fields = (packed[:, None, :] >> shifts[None, :, None]) & ((1 << WIDTH) - 1)
    return tl.reshape(fields, [rows.shape[0], RUN])


@triton.jit
def _read_factors(
    scales: tl.tensor,
    sub_scales: tl.tensor,
    start: tl.tensor,
    GROUP: tl.constexpr,
    SPAN: tl.constexpr,
    RUN: tl.constexpr,
) -> tl.tensor:
    """The scale, or else the minimum, of each group: [outputs, groups, 1]."""
    groups = start // GROUP + tl.arange(0, RUN // GROUP)[None, :]
    factors = tl.load(scales.to(tl.pointer_type(tl.float16)) + groups * GROUP // SPAN).to(
        tl.float32
    )
    if SPAN > GROUP:
        factors *= tl.load(sub_scales.to(tl.pointer_type(tl.int8)) + groups).to(tl.float32)
    return factors[:, :, None]


@triton.jit
def _read_weights(
    rows: tl.tensor,  # [outputs, 1]: where each output's row begins
    start: tl.tensor,
    DEPTH: tl.constexpr,
    BITS: tl.constexpr,
    ZERO: tl.constexpr,
    GROUP: tl.constexpr,
    SPAN: tl.constexpr,
    HAS_MINIMUM: tl.constexpr,
    RUN: tl.constexpr,
) -> tl.tensor:
    """[outputs, RUN], from the input `start` on."""
    if BITS == 0:
        inputs = start + tl.arange(0, RUN)[None, :]
        weights = tl.load(rows + inputs, inputs < DEPTH, 0.0)
    else:
        LOW: tl.constexpr = 8 if BITS == 8 else 4 if BITS >= 4 else 2
        numbers = _read_bits(rows, start, LOW, RUN)
        if BITS > LOW:
            numbers |= _read_bits(rows + DEPTH * LOW // 8, start, BITS - LOW, RUN) << LOW
        scales = rows + DEPTH * BITS // 8
        sub_scales = scales + DEPTH // SPAN * (4 if HAS_MINIMUM else 2)
        by_group = tl.reshape(numbers - ZERO, [rows.shape[0], RUN // GROUP, GROUP]).to(tl.float32)
        by_group *= _read_factors(scales, sub_scales, start, GROUP, SPAN, RUN)
        if HAS_MINIMUM:
            minimums, sub_minimums = scales + DEPTH // SPAN * 2, sub_scales + DEPTH // GROUP
            by_group -= _read_factors(minimums, sub_minimums, start, GROUP, SPAN, RUN)
        weights = tl.reshape(by_group, [rows.shape[0], RUN])
    return weights


@triton.jit(do_not_specialize=["num_rows"])
def multiply(
    source: tl.tensor,  # [rows, INPUTS]
    target: tl.tensor,  # [num_rows, TARGET_WIDTH]
    bias: tl.tensor,
    num_rows: tl.int32,
    # These four are for experts, and otherwise None. A row of the target is then a token's choice.
    order: tl.tensor,  # the choices, sorted by expert
    tile_experts: tl.tensor,
    tile_starts: tl.tensor,  # in `order`
    tile_ends: tl.tensor,
    CHOICES_IN_ROW: tl.constexpr,  # of the source
    TARGET_WIDTH: tl.constexpr,
    FIRST_OUTPUT: tl.constexpr,  # in the target
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    OUTPUTS: tl.constexpr,  # of each expert
    weights: tl.tensor,  # [experts x OUTPUTS, ROW_SIZE]
    ROW_SIZE: tl.constexpr,
    DEPTH: tl.constexpr,  # the inputs that a row of weights holds
    FIRST_INPUT: tl.constexpr,  # of those, the ones to use. A rank's share may cut through a block
    INPUTS: tl.constexpr,
    BITS: tl.constexpr,
    ZERO: tl.constexpr,
    GROUP: tl.constexpr,
    SPAN: tl.constexpr,
    HAS_MINIMUM: tl.constexpr,
    RUN: tl.constexpr,
) -> None:
    """Grid: blocks of columns, tiles of rows. Spare tiles of experts are empty."""
    # Programs that run together take a square of the target, and so share their inputs in L2.
    tile, block = tl.swizzle2d(
        tl.program_id(1), tl.program_id(0), tl.num_programs(1), tl.num_programs(0), 8
    )
    if order is None:
        first, end = tile * ROWS, num_rows
    else:
        first, end = tl.load(tile_starts + tile), tl.load(tile_ends + tile)
    if first < end:
        numbers, columns = first + tl.arange(0, ROWS), block * COLUMNS + tl.arange(0, COLUMNS)
        is_real, is_output = (numbers < end)[:, None], (columns < OUTPUTS)[None, :]
        rows, outputs = numbers.to(tl.int64), tl.minimum(columns, OUTPUTS - 1).to(tl.int64)
        if order is not None:
            rows = tl.load(order + numbers, numbers < end, 0)
            outputs += tl.load(tile_experts + tile) * OUTPUTS
        left = source + (rows // CHOICES_IN_ROW * INPUTS)[:, None]
        right = weights + (outputs * ROW_SIZE)[:, None]
        sums = tl.zeros([ROWS, COLUMNS], tl.float32)
        for start in range(0, DEPTH, RUN):
            inputs = start - FIRST_INPUT + tl.arange(0, RUN)[None, :]
            x = tl.load(left + inputs, is_real & (inputs >= 0) & (inputs < INPUTS), 0.0)
            read = _read_weights(right, start, DEPTH, BITS, ZERO, GROUP, SPAN, HAS_MINIMUM, RUN)
            sums = tl.dot(x, tl.trans(read.to(x.dtype)), sums, input_precision="ieee")
        places = FIRST_OUTPUT + columns[None, :]
        if bias is not None:
            sums += tl.load(bias + places, is_output, 0.0).to(tl.float32)
        tl.store(target + rows[:, None] * TARGET_WIDTH + places, sums, is_real & is_output)


@triton.jit(do_not_specialize=["count"])
def look_up(
    indexes: tl.tensor,
    target: tl.tensor,  # [count, INPUTS]
    count: tl.int32,
    ROWS: tl.constexpr,
    weights: tl.tensor,  # this and the rest are as in `multiply`
    ROW_SIZE: tl.constexpr,
    DEPTH: tl.constexpr,
    FIRST_INPUT: tl.constexpr,
    INPUTS: tl.constexpr,
    BITS: tl.constexpr,
    ZERO: tl.constexpr,
    GROUP: tl.constexpr,
    SPAN: tl.constexpr,
    HAS_MINIMUM: tl.constexpr,
    RUN: tl.constexpr,
) -> None:
    """Grid: tiles of rows, runs of inputs. So the embedding of a tied head needs no second copy."""
    rows, start = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.program_id(1) * RUN
    weights += tl.load(indexes + rows, rows < count, 0).to(tl.int64) * ROW_SIZE
    read = _read_weights(weights, start, DEPTH, BITS, ZERO, GROUP, SPAN, HAS_MINIMUM, RUN)
    inputs = start - FIRST_INPUT + tl.arange(0, RUN)[None, :]
    inside = (rows < count) & (inputs >= 0) & (inputs < INPUTS)
    tl.store(target + rows.to(tl.int64) * INPUTS + inputs, read, inside)
