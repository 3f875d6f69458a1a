"""Matrix multiplication, of floats or of the quantized rows that `cuda/packing.py` describes.

The inputs are cut into equal *slices*. Each is summed in order, and then the slices are added in
order: by one program, or by `add_slices` if each has had a program of its own. So for a given shape
of tile and number of slices, a row's result doesn't depend on the other rows.
"""

import triton
import triton.language as tl

from camshaft.workers.backends.cuda.kernels.routing import find_tile
from camshaft.workers.backends.cuda.kernels.rowwise import apply_gate


@triton.jit
def _read_bits(
    rows: tl.tensor, start: tl.tensor, WIDTH: tl.constexpr, RUN: tl.constexpr
) -> tl.tensor:
    """Unpack a run of fields that are WIDTH bits wide, as [outputs, RUN].

    `interleave` keeps a word's fields in one thread, which then needs only their one scale. After a
    broadcast shift, Triton deals them out to several threads.
    """
    WORDS: tl.constexpr = RUN * WIDTH // 32
    words = rows.to(tl.pointer_type(tl.uint32))
    fields = tl.load(words + start // RUN * WORDS + tl.arange(0, WORDS)[None, :])
    for halving in tl.static_range(1, 4):
        if 8 >> halving >= WIDTH:
            fields = tl.interleave(fields, fields >> (8 >> halving))
    fields = tl.interleave(fields, fields >> 16)
    return tl.interleave(fields, fields >> 8) & ((1 << WIDTH) - 1)


@triton.jit
def _from_float8(codes: tl.tensor) -> tl.tensor:
    """Triton's own FP8 type needs a newer GPU. As a float16, these bits mean 1/256 of the value."""
    halves = (codes & 127) << 7 | (codes & 128) << 8
    return halves.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32) * 256


@triton.jit
def _look_up_codes(codes: tl.tensor, CODEBOOK: tl.constexpr) -> tl.tensor:
    """Pick each code's byte from the four words of a codebook, without touching the memory."""
    words = tl.full(codes.shape, CODEBOOK & 0xFFFFFFFF, tl.uint32)
    for index in tl.static_range(1, 4):
        word = tl.full(codes.shape, CODEBOOK >> 32 * index & 0xFFFFFFFF, tl.uint32)
        words = tl.where(codes >> 2 == index, word, words)
    return words >> (codes & 3) * 8 & 255


@triton.jit
def _read_factors(
    factors: tl.tensor,
    sub_factors: tl.tensor,
    start: tl.tensor,
    GROUP_SIZE: tl.constexpr,
    INPUTS_PER_SCALE: tl.constexpr,
    SCALE_TYPE: tl.constexpr,
    SUB_SCALES: tl.constexpr,
    RUN: tl.constexpr,
) -> tl.tensor:
    """Read a run's scales or its offsets, as [outputs, quantization groups, 1]."""
    indexes = start // GROUP_SIZE + tl.arange(0, RUN // GROUP_SIZE)[None, :]
    typed = factors.to(tl.pointer_type(SCALE_TYPE))
    result = tl.load(typed + indexes * GROUP_SIZE // INPUTS_PER_SCALE).to(tl.float32)
    if SUB_SCALES == "int8":
        result *= tl.load(sub_factors.to(tl.pointer_type(tl.int8)) + indexes).to(tl.float32)
    elif SUB_SCALES == "float8":
        result *= _from_float8(tl.load(sub_factors + indexes).to(tl.uint32))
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
    SCALE_TYPE: tl.constexpr,
    SUB_SCALES: tl.constexpr,
    OFFSETS: tl.constexpr,
    CODEBOOK: tl.constexpr,
    IS_FLOAT8: tl.constexpr,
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
        if CODEBOOK != 0:
            codes = _look_up_codes(codes, CODEBOOK)
        if IS_FLOAT8:
            values = _from_float8(codes)
        else:  # these are the bits of the float 2**23 + code. Converting is several times slower
            values = (codes | 0x4B000000).to(tl.float32, bitcast=True) - (2.0**23 + ZERO_POINT)
        values = tl.reshape(values, [rows.shape[0], RUN // GROUP_SIZE, GROUP_SIZE])
        SIZE: tl.constexpr = (
            STORED_INPUTS // INPUTS_PER_SCALE * (4 if tl.float32 == SCALE_TYPE else 2)
        )
        factors = rows + STORED_INPUTS * BITS // 8
        sub_factors = factors + SIZE * (1 if OFFSETS == "none" else 2)
        scales = _read_factors(
            factors, sub_factors, start, GROUP_SIZE, INPUTS_PER_SCALE, SCALE_TYPE, SUB_SCALES, RUN
        )
        values *= scales
        if OFFSETS != "none":
            offsets = _read_factors(
                factors + SIZE, sub_factors + STORED_INPUTS // GROUP_SIZE, start,
                GROUP_SIZE, INPUTS_PER_SCALE, SCALE_TYPE, SUB_SCALES, RUN,
            )  # fmt: skip
            values -= offsets * scales if OFFSETS == "scaled" else offsets
        weights = tl.reshape(values, [rows.shape[0], RUN])
    return weights


@triton.jit(do_not_specialize=["num_rows", "list_length"])
def multiply(
    source: tl.tensor,  # [rows, INPUTS]
    target: tl.tensor,  # [num_rows, TARGET_WIDTH], and that for each slice if IS_SPLIT
    bias: tl.tensor,  # [experts, outputs of all parts]
    num_rows: tl.int32,
    # These three are a `Routing`, or None. With experts, the target has a row for each choice.
    counts: tl.tensor,
    lists: tl.tensor,
    list_length: tl.int32,
    # With an `Activation`, the outputs are gates and then ups, and the target gets their product.
    slope: tl.float32,
    cubic: tl.float32,
    IS_EXACT_GELU: tl.constexpr,
    LIMIT: tl.constexpr,
    IS_GATED: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,
    CHOICES_PER_ROW: tl.constexpr,  # the target's rows for each of the source's
    TARGET_WIDTH: tl.constexpr,
    FIRST_OUTPUT: tl.constexpr,  # the target's first column to write
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    OUTPUTS: tl.constexpr,  # per expert
    SLICES: tl.constexpr,
    IS_SPLIT: tl.constexpr,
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
    SCALE_TYPE: tl.constexpr,
    SUB_SCALES: tl.constexpr,
    OFFSETS: tl.constexpr,
    CODEBOOK: tl.constexpr,
    IS_FLOAT8: tl.constexpr,
    RUN: tl.constexpr,
) -> None:
    """Compute a tile of `source @ weights.T + bias`. Grid: tiles of columns, of rows, slices."""
    SLICE: tl.constexpr = (STORED_INPUTS + RUN - 1) // RUN // SLICES * RUN
    # Programs that run together take a square of the target, and so share their inputs in L2.
    row_tile, column_tile = tl.swizzle2d(
        tl.program_id(1), tl.program_id(0), tl.num_programs(1), tl.num_programs(0), 8
    )
    if counts is None:
        first = row_tile * ROWS
        end = num_rows
    else:
        expert, first, end = find_tile(counts, row_tile, ROWS, PADDED_EXPERTS)
    if first < end:
        indexes = first + tl.arange(0, ROWS)
        is_real = (indexes < end)[:, None]
        rows = indexes.to(tl.int64)
        columns = column_tile * COLUMNS + tl.arange(0, COLUMNS)
        outputs = tl.minimum(columns, OUTPUTS - 1).to(tl.int64)
        if IS_GATED:  # a gate and its up become neighbours
            outputs = outputs // 2 + outputs % 2 * (OUTPUTS // 2)
        biases = FIRST_OUTPUT + outputs
        if counts is not None:
            biases += expert * TARGET_WIDTH * (2 if IS_GATED else 1)
            rows = tl.load(lists + expert * list_length + indexes, indexes < end, 0).to(tl.int64)
            outputs += expert * OUTPUTS
        left = source + (rows // CHOICES_PER_ROW * INPUTS)[:, None]
        right = weights + (outputs * ROW_SIZE)[:, None]
        sums = tl.zeros([ROWS, COLUMNS], tl.float32)
        for nth in range(1 if IS_SPLIT else SLICES):
            slice_sums = tl.zeros([ROWS, COLUMNS], tl.float32)
            for offset in range(0, SLICE, RUN):
                start = (tl.program_id(2) + nth) * SLICE + offset
                inputs = start - FIRST_INPUT + tl.arange(0, RUN)[None, :]
                x = tl.load(left + inputs, is_real & (inputs >= 0) & (inputs < INPUTS), 0.0)
                read = _read_weights(
                    right, start, STORED_INPUTS,
                    BITS, ZERO_POINT, GROUP_SIZE, INPUTS_PER_SCALE,
                    SCALE_TYPE, SUB_SCALES, OFFSETS, CODEBOOK, IS_FLOAT8, RUN,
                )  # fmt: skip
                read = tl.trans(read.to(x.dtype))
                slice_sums = tl.dot(x, read, slice_sums, input_precision="tf32x3")
            sums = slice_sums if IS_SPLIT or SLICES == 1 else sums + slice_sums

        if bias is not None:
            sums += tl.load(bias + biases[None, :]).to(tl.float32)
        if IS_GATED:
            gates, ups = tl.split(tl.reshape(sums, [ROWS, COLUMNS // 2, 2]))
            results = apply_gate(gates, ups, slope, cubic, IS_EXACT_GELU, LIMIT)
            places = column_tile * (COLUMNS // 2) + tl.arange(0, COLUMNS // 2)[None, :]
            is_output = places < OUTPUTS // 2
        else:
            results = sums
            places = FIRST_OUTPUT + columns[None, :]
            is_output = (columns < OUTPUTS)[None, :]
        rows += tl.program_id(2) * num_rows
        tl.store(target + rows[:, None] * TARGET_WIDTH + places, results, is_real & is_output)


@triton.jit
def add_slices(
    slices: tl.tensor,  # [SLICES, rows, OUTPUTS]
    target: tl.tensor,
    bias: tl.tensor,
    TARGET_WIDTH: tl.constexpr,
    FIRST_OUTPUT: tl.constexpr,
    OUTPUTS: tl.constexpr,
    SLICES: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Finish a `multiply` that was split. Grid: rows, tiles of columns."""
    row = tl.program_id(0)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    inside = columns < OUTPUTS
    sums = tl.zeros([COLUMNS], tl.float32)
    for nth in tl.static_range(SLICES):
        sums += tl.load(slices + (nth * tl.num_programs(0) + row) * OUTPUTS + columns, inside, 0.0)
    if bias is not None:
        sums += tl.load(bias + FIRST_OUTPUT + columns, inside, 0.0).to(tl.float32)
    tl.store(target + row * TARGET_WIDTH + FIRST_OUTPUT + columns, sums, inside)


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
    SCALE_TYPE: tl.constexpr,
    SUB_SCALES: tl.constexpr,
    OFFSETS: tl.constexpr,
    CODEBOOK: tl.constexpr,
    IS_FLOAT8: tl.constexpr,
    RUN: tl.constexpr,
) -> None:
    """Dequantize some rows of a packed matrix. Grid: tiles of rows, runs of inputs."""
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    start = tl.program_id(1) * RUN
    weights += tl.load(indexes + rows, rows < count, 0).to(tl.int64) * ROW_SIZE
    read = _read_weights(
        weights, start, STORED_INPUTS,
        BITS, ZERO_POINT, GROUP_SIZE, INPUTS_PER_SCALE,
        SCALE_TYPE, SUB_SCALES, OFFSETS, CODEBOOK, IS_FLOAT8, RUN,
    )  # fmt: skip
    inputs = start - FIRST_INPUT + tl.arange(0, RUN)[None, :]
    inside = (rows < count) & (inputs >= 0) & (inputs < INPUTS)
    tl.store(target + rows.to(tl.int64) * INPUTS + inputs, read, inside)
