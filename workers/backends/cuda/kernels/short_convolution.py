"""The gated short convolution, which `interface.Convolution` defines.

A step's source state is never its target, so all rows are computed at once.
"""

import triton
import triton.language as tl

from camshaft.workers.backends import batch

_SOURCE = tl.constexpr(batch.SOURCE_STATE)
_TARGET = tl.constexpr(batch.TARGET_STATE)
_SNAPSHOT = tl.constexpr(batch.SNAPSHOT)


@triton.jit
def convolve(
    projected: tl.tensor,  # [rows, 3, CHANNELS]
    target: tl.tensor,
    weights: tl.tensor,
    states: tl.tensor,  # starting at this layer's part of the first state
    row_states: tl.tensor,  # `Batch.states`
    requests: tl.tensor,  # each row's request, or -1 for padding
    request_starts: tl.tensor,
    positions: tl.tensor,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    RING_LENGTH: tl.constexpr,
    STATE_SIZE: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Write a row's output, and the states that end with it. Grid: rows, tiles of channels."""
    row = tl.program_id(0).to(tl.int64)
    request = tl.load(requests + row)
    if request >= 0:
        columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
        inside = columns < CHANNELS
        rows_before = row - tl.load(request_starts + request)
        is_last = row + 1 == tl.load(request_starts + request + 1)
        source = tl.maximum(tl.load(row_states + 4 * row + _SOURCE), 0).to(tl.int64)
        updated = tl.load(row_states + 4 * row + _TARGET).to(tl.int64)
        snapshot = tl.load(row_states + 4 * row + _SNAPSHOT).to(tl.int64)
        total = tl.zeros([COLUMNS], tl.float32)
        for back in tl.static_range(RING_LENGTH):
            position = tl.load(positions + row) - back
            in_ring = states + (position + RING_LENGTH) % RING_LENGTH * CHANNELS + columns
            if rows_before >= back:
                earlier = projected + (row - back) * 3 * CHANNELS + columns
                x = tl.load(earlier, inside, 0.0).to(tl.float32)
                x *= tl.load(earlier + 2 * CHANNELS, inside, 0.0).to(tl.float32)
            else:
                x = tl.where(
                    position >= 0, tl.load(in_ring + source * STATE_SIZE, inside, 0.0), 0.0
                )
            if back < TAPS:
                total += x * tl.load(weights + (TAPS - 1 - back) * CHANNELS + columns, inside, 0.0)
            if is_last:
                tl.store(in_ring + updated * STATE_SIZE, x, inside)
            if snapshot >= 0:
                tl.store(in_ring + snapshot * STATE_SIZE, x, inside)
        gates = tl.load(projected + (3 * row + 1) * CHANNELS + columns, inside, 0.0)
        tl.store(target + row * CHANNELS + columns, total * gates.to(tl.float32), inside)
