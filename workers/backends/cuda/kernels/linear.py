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
    """Unpack a run of fields that are WIDTH bits wide, as [outputs, RUN]."""
    BYTES: tl.constexpr = RUN * WIDTH // 8
    packed = tl.load(rows + start // RUN * BYTES + tl.arange(0, BYTES)[None, :]).to(tl.int32)
    shifts = tl.arange(0, 8 // WIDTH) * WIDTH
    fields = (packed[:, None, :] >> shifts[None, :, None]) & ((1 << WIDTH) - 1)
    return tl.reshape(fields, [rows.shape[0], RUN])


@triton.jit
def _read_factors(
    factors: tl.tensor,
    sub_factors: tl.tensor,
    start: tl.tensor,
    GROUP_SIZE: tl.constexpr,
    INPUTS_PER_SCALE: tl.constexpr,
    RUN: tl.constexpr,
) -> tl.tensor:
    """Read a run's scales or its offsets, as [outputs, quantization groups, 1]."""
    indexes = start // GROUP_SIZE + tl.arange(0, RUN // GROUP_SIZE)[None, :]
    halves = factors.to(tl.pointer_type(tl.float16))
    result = tl.load(halves + indexes * GROUP_SIZE // INPUTS_PER_SCALE).to(tl.float32)
    if INPUTS_PER_SCALE > GROUP_SIZE:
        result *= tl.load(sub_factors.to(tl.pointer_type(tl.int8)) + indexes).to(tl.float32)
    return result[:, :, None]


@triton.jit
def _read_weights(
    rows: tl.tensor,  # [outputs, 1]: where each output's row begins
    start: tl.tensor,
    STORED_INPUTS: tl.constexpr,
    BITS: tl.constexpr,
    ZERO_POINT: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    INPUTS_PER_SCALE: tl.constexpr,
    HAS_OFFSET: tl.constexpr,
    RUN: tl.constexpr,
) -> tl.tensor:
    """Read and dequantize the weights from input `start` on, as [outputs, RUN]."""
    if BITS == 0:
        inputs = start + tl.arange(0, RUN)[None, :]
        weights = tl.load(rows + inputs, inputs < STORED_INPUTS, 0.0)
    else:
        LOW: tl.constexpr = 8 if BITS == 8 else 4 if BITS >= 4 else 2
        codes = _read_bits(rows, start, LOW, RUN)
        if BITS > LOW:
            codes |= _read_bits(rows + STORED_INPUTS * LOW // 8, start, BITS - LOW, RUN) << LOW
        scales = rows + STORED_INPUTS * BITS // 8
        sub_scales = scales + STORED_INPUTS // INPUTS_PER_SCALE * (4 if HAS_OFFSET else 2)
        values = tl.reshape(codes - ZERO_POINT, [rows.shape[0], RUN // GROUP_SIZE, GROUP_SIZE])
        values = values.to(tl.float32)
        values *= _read_factors(scales, sub_scales, start, GROUP_SIZE, INPUTS_PER_SCALE, RUN)
        if HAS_OFFSET:
            offsets = scales + STORED_INPUTS // INPUTS_PER_SCALE * 2
            sub_offsets = sub_scales + STORED_INPUTS // GROUP_SIZE
            values -= _read_factors(offsets, sub_offsets, start, GROUP_SIZE, INPUTS_PER_SCALE, RUN)
        weights = tl.reshape(values, [rows.shape[0], RUN])
    return weights


@triton.jit(do_not_specialize=["num_rows"])
def multiply(
    source: tl.tensor,  # [rows, INPUTS]
    target: tl.tensor,  # [num_rows, TARGET_WIDTH]
    bias: tl.tensor,
    num_rows: tl.int32,
    # These four are an `ExpertTiles`, or all None. With experts, the target has a row per choice.
    order: tl.tensor,
    tile_experts: tl.tensor,
    tile_starts: tl.tensor,
    tile_ends: tl.tensor,
    CHOICES_PER_ROW: tl.constexpr,  # the target's rows for each of the source's
    TARGET_WIDTH: tl.constexpr,
    FIRST_OUTPUT: tl.constexpr,  # the target's first column to write
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    OUTPUTS: tl.constexpr,  # per expert
    # The rest come from `Part.kernel_arguments`.
    weights: tl.tensor,  # [experts x OUTPUTS, ROW_SIZE]
    ROW_SIZE: tl.constexpr,
    STORED_INPUTS: tl.constexpr,
    FIRST_INPUT: tl.constexpr,  # not 0 if a rank's slice begins among weights that share a scale
    INPUTS: tl.constexpr,
    BITS: tl.constexpr,  # 0 for floats
    ZERO_POINT: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    INPUTS_PER_SCALE: tl.constexpr,
    HAS_OFFSET: tl.constexpr,
    RUN: tl.constexpr,
) -> None:
    """Compute a tile of `source @ weights.T + bias`. Grid: tiles of columns, tiles of rows."""
    # Programs that run together take a square of the target, and so share their inputs in L2.
    row_tile, column_tile = tl.swizzle2d(
        tl.program_id(1), tl.program_id(0), tl.num_programs(1), tl.num_programs(0), 8
    )
    if order is None:
        first = row_tile * ROWS
        end = num_rows
    else:
        first = tl.load(tile_starts + row_tile)
        end = tl.load(tile_ends + row_tile)
    if first < end:  # experts have spare tiles, which are empty
        indexes = first + tl.arange(0, ROWS)
        columns = column_tile * COLUMNS + tl.arange(0, COLUMNS)
        is_real = (indexes < end)[:, None]
        is_output = (columns < OUTPUTS)[None, :]
        rows = indexes.to(tl.int64)
        outputs = tl.minimum(columns, OUTPUTS - 1).to(tl.int64)
        if order is not None:
            rows = tl.load(order + indexes, indexes < end, 0)
            outputs += tl.load(tile_experts + row_tile) * OUTPUTS
        left = source + (rows // CHOICES_PER_ROW * INPUTS)[:, None]
        right = weights + (outputs * ROW_SIZE)[:, None]
        sums = tl.zeros([ROWS, COLUMNS], tl.float32)
        for start in range(0, STORED_INPUTS, RUN):
            inputs = start - FIRST_INPUT + tl.arange(0, RUN)[None, :]
            x = tl.load(left + inputs, is_real & (inputs >= 0) & (inputs < INPUTS), 0.0)
            read = _read_weights(
                right, start, STORED_INPUTS,
                BITS, ZERO_POINT, GROUP_SIZE, INPUTS_PER_SCALE, HAS_OFFSET, RUN,
            )  # fmt: skip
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
    # The rest are as in `multiply`.
    weights: tl.tensor,
    ROW_SIZE: tl.constexpr,
    STORED_INPUTS: tl.constexpr,
    FIRST_INPUT: tl.constexpr,
    INPUTS: tl.constexpr,
    BITS: tl.constexpr,
    ZERO_POINT: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    INPUTS_PER_SCALE: tl.constexpr,
    HAS_OFFSET: tl.constexpr,
    RUN: tl.constexpr,
) -> None:
    """Dequantize some rows of a packed matrix. Grid: tiles of rows, runs of inputs."""
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    start = tl.program_id(1) * RUN
    weights += tl.load(indexes + rows, rows < count, 0).to(tl.int64) * ROW_SIZE
    read = _read_weights(
        weights, start, STORED_INPUTS,
        BITS, ZERO_POINT, GROUP_SIZE, INPUTS_PER_SCALE, HAS_OFFSET, RUN,
    )  # fmt: skip
    inputs = start - FIRST_INPUT + tl.arange(0, RUN)[None, :]
    inside = (rows < count) & (inputs >= 0) & (inputs < INPUTS)
    tl.store(target + rows.to(tl.int64) * INPUTS + inputs, read, inside)
