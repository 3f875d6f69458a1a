"""The gated delta rule. `reference_delta_rule.State` describes a state's layout.

Only the recurrence itself goes token by token. Three more kernels do the rest for all rows at once.
They pass results in float32 *working rows*: a step's rows, with room before each request for the
drafts that its last step accepted, which the recurrence applies again.
"""

import triton
import triton.language as tl

# The columns of `Batch.states`
_SOURCE = tl.constexpr(0)
_TARGET = tl.constexpr(1)
_FIRST_DRAFT = tl.constexpr(2)
_SNAPSHOT = tl.constexpr(3)


@triton.jit
def _source_state(
    states: tl.tensor, row_states: tl.tensor, row: tl.tensor, STATE_SIZE: tl.constexpr
) -> tl.tensor:
    """A sequence's first step has no source. It gets the first state, and uses nothing of it."""
    return states + tl.maximum(tl.load(row_states + 4 * row + _SOURCE), 0).to(tl.int64) * STATE_SIZE


@triton.jit
def _count_accepted(tokens: tl.tensor, position: tl.tensor, MAX_DRAFTS: tl.constexpr) -> tl.tensor:
    """A draft model's state may be out of date, which mustn't lead outside the ring."""
    accepted = position - tl.load(tokens).to(tl.int32)
    return tl.maximum(tl.minimum(tl.minimum(accepted, position), MAX_DRAFTS), 0)


@triton.jit
def _read_inputs(
    new: tl.tensor,  # pointers to some columns of the request's first row
    ring: tl.tensor,  # pointers to the same inputs in the source state's ring
    inside: tl.tensor,
    wanted: tl.tensor,
    position: tl.tensor,
    WIDTH: tl.constexpr,
    RING: tl.constexpr,
    INPUTS: tl.constexpr,
) -> tl.tensor:
    """Read the input at position `wanted`: from the ring if it is before the step's `position`.

    Before the sequence's first token, inputs are zeros.
    """
    new += (wanted - position).to(tl.int64) * WIDTH
    ring += (wanted + RING) % RING * INPUTS
    wanted += tl.zeros(inside.shape, tl.int32)  # the interpreter can't mask with a scalar
    old = tl.load(ring, inside & (wanted >= 0) & (wanted < position), 0.0)
    return old + tl.load(new, inside & (wanted >= position), 0.0).to(tl.float32)


@triton.jit
def prepare(
    projected: tl.tensor,
    prepared: tl.tensor,  # working rows of queries, keys, values, strengths and decays
    convolution: tl.tensor,
    decay_rates: tl.tensor,
    decay_biases: tl.tensor,
    states: tl.tensor,  # starting at this layer's part of the first state
    row_states: tl.tensor,
    requests: tl.tensor,  # each row's request
    request_starts: tl.tensor,
    positions: tl.tensor,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    TAPS: tl.constexpr,
    MAX_DRAFTS: tl.constexpr,
    STATE_SIZE: tl.constexpr,
    VECTORS: tl.constexpr,
    PADDED_DIM: tl.constexpr,
) -> None:
    """Convolve and scale some of a row's queries, keys and values. Grid: rows, tiles of those."""
    KEYS: tl.constexpr = KEY_HEADS * KEY_DIM
    CHANNELS: tl.constexpr = 2 * KEYS + HEADS * VALUE_DIM
    INPUTS: tl.constexpr = CHANNELS + 2 * HEADS
    WIDTH: tl.constexpr = INPUTS + HEADS * VALUE_DIM
    RING: tl.constexpr = TAPS + MAX_DRAFTS
    row = tl.program_id(0)
    request = tl.load(requests + row)
    if request >= 0:
        first = tl.load(request_starts + request)
        position = tl.load(positions + first)
        new = projected + first.to(tl.int64) * WIDTH
        ring = _source_state(states, row_states, row, STATE_SIZE) + HEADS * KEY_DIM * VALUE_DIM
        accepted = _count_accepted(ring + RING * INPUTS, position, MAX_DRAFTS)

        vectors = tl.program_id(1) * VECTORS + tl.arange(0, VECTORS)[:, None]
        heads = vectors - 2 * KEY_HEADS
        is_value = (heads >= 0) & (heads < HEADS)
        dims = tl.arange(0, PADDED_DIM)[None, :]
        columns = tl.where(heads < 0, vectors * KEY_DIM, 2 * KEYS + heads * VALUE_DIM) + dims
        inside = ((heads < 0) & (dims < KEY_DIM)) | (is_value & (dims < VALUE_DIM))
        scalars = CHANNELS + heads
        for index in range(tl.where(row == first, row - accepted, row), row + 1):
            now = position + index - first
            x = tl.zeros(inside.shape, tl.float32)
            for tap in tl.static_range(TAPS):
                x += tl.load(convolution + tap * CHANNELS + columns, inside, 0.0) * _read_inputs(
                    new + columns, ring + columns, inside, now + tap + 1 - TAPS, position,
                    WIDTH, RING, INPUTS,
                )  # fmt: skip
            x *= tl.sigmoid(x)
            squares = (tl.sum(x * x, 1)[:, None] + 1e-6) * tl.where(vectors < KEY_HEADS, KEY_DIM, 1)
            x *= tl.where(is_value, 1.0, tl.rsqrt(squares))
            target = prepared + (index + (request + 1) * MAX_DRAFTS).to(tl.int64) * INPUTS
            tl.store(target + columns, x, inside)

            after_gates = new + HEADS * VALUE_DIM + scalars
            strength = _read_inputs(
                after_gates, ring + scalars, is_value, now, position, WIDTH, RING, INPUTS
            )
            decay = tl.load(decay_biases + heads, is_value, 0.0) + _read_inputs(
                after_gates + HEADS, ring + scalars + HEADS, is_value, now, position,
                WIDTH, RING, INPUTS,
            )  # fmt: skip
            softplus = tl.maximum(decay, 0.0) + tl.log(1 + tl.exp(-tl.abs(decay)))
            decay = tl.exp(tl.load(decay_rates + heads, is_value, 0.0) * softplus)
            tl.store(target + scalars, tl.sigmoid(strength), is_value)
            tl.store(target + scalars + HEADS, decay, is_value)


@triton.jit
def recur(
    prepared: tl.tensor,
    outputs: tl.tensor,  # working rows of [HEADS, VALUE_DIM]
    key_head_of: tl.tensor,
    states: tl.tensor,
    row_states: tl.tensor,
    request_starts: tl.tensor,
    positions: tl.tensor,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    TAPS: tl.constexpr,
    MAX_DRAFTS: tl.constexpr,
    STATE_SIZE: tl.constexpr,
    PADDED_KEY_DIM: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Carry some columns of a head's matrix through a request's tokens, in one warp's registers.

    Grid: tiles of columns, value heads, requests.
    """
    KEYS: tl.constexpr = KEY_HEADS * KEY_DIM
    CHANNELS: tl.constexpr = 2 * KEYS + HEADS * VALUE_DIM
    INPUTS: tl.constexpr = CHANNELS + 2 * HEADS
    TOKENS_AT: tl.constexpr = HEADS * KEY_DIM * VALUE_DIM + (TAPS + MAX_DRAFTS) * INPUTS
    head = tl.program_id(1)
    request = tl.program_id(2)
    first = tl.load(request_starts + request)
    end = tl.load(request_starts + request + 1)
    if first < end:
        position = tl.load(positions + first)
        source = _source_state(states, row_states, first, STATE_SIZE)
        target = states + tl.load(row_states + 4 * first + _TARGET).to(tl.int64) * STATE_SIZE
        last_kept = tl.load(row_states + 4 * first + _FIRST_DRAFT) - 1 - position + first
        ks = tl.arange(0, PADDED_KEY_DIM)[:, None]
        vs = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
        is_key = ks < KEY_DIM
        is_value = vs < VALUE_DIM
        cells = (head * KEY_DIM + ks) * VALUE_DIM + vs
        is_cell = is_key & is_value
        queries = tl.load(key_head_of + head).to(tl.int32) * KEY_DIM + ks
        values = head * VALUE_DIM + vs

        matrix = tl.load(source + cells, is_cell & (tl.zeros_like(cells) < position), 0.0)
        accepted = _count_accepted(source + TOKENS_AT, position, MAX_DRAFTS)
        for index in tl.range(first - accepted, end, num_stages=3):
            working_row = (index + (request + 1) * MAX_DRAFTS).to(tl.int64)
            row = prepared + working_row * INPUTS
            query = tl.load(row + queries, is_key, 0.0)
            key = tl.load(row + KEYS + queries, is_key, 0.0)
            value = tl.load(row + 2 * KEYS + values, is_value, 0.0)
            strength = tl.load(row + CHANNELS + head)
            decay = tl.load(row + CHANNELS + HEADS + head)
            snapshot = tl.load(row_states + 4 * tl.maximum(index, first) + _SNAPSHOT)
            matrix *= decay
            matrix += key * (strength * (value - tl.sum(key * matrix, 0)[None, :]))
            output = tl.sum(query * matrix, 0)[None, :]
            tl.store(outputs + working_row * HEADS * VALUE_DIM + values, output, is_value)
            if index == last_kept:
                tl.store(target + cells, matrix, is_cell)
            if (snapshot >= 0) & (index >= first):
                tl.store(states + snapshot.to(tl.int64) * STATE_SIZE + cells, matrix, is_cell)


@triton.jit
def normalize_and_gate(
    projected: tl.tensor,
    outputs: tl.tensor,
    target: tl.tensor,
    requests: tl.tensor,
    norm: tl.tensor,
    epsilon: tl.float32,
    CHANNELS: tl.constexpr,
    HEADS: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    MAX_DRAFTS: tl.constexpr,
    VECTORS: tl.constexpr,
    PADDED_DIM: tl.constexpr,
) -> None:
    """Finish some of a row's heads. Grid: rows, tiles of heads."""
    VALUES: tl.constexpr = HEADS * VALUE_DIM
    row = tl.program_id(0).to(tl.int64)
    heads = tl.program_id(1) * VECTORS + tl.arange(0, VECTORS)[:, None]
    dims = tl.arange(0, PADDED_DIM)[None, :]
    columns = heads * VALUE_DIM + dims
    inside = (heads < HEADS) & (dims < VALUE_DIM)
    working_row = row + (tl.load(requests + row) + 1) * MAX_DRAFTS
    x = tl.load(outputs + working_row * VALUES + columns, inside, 0.0)
    x *= tl.rsqrt(tl.sum(x * x, 1)[:, None] / VALUE_DIM + epsilon)
    gates = projected + row * (CHANNELS + VALUES + 2 * HEADS) + CHANNELS
    gate = tl.load(gates + columns, inside, 0.0).to(tl.float32)
    x *= tl.load(norm + dims, dims < VALUE_DIM, 0.0) * gate * tl.sigmoid(gate)
    tl.store(target + row * VALUES + columns, x, inside)


@triton.jit
def save_inputs(
    projected: tl.tensor,
    states: tl.tensor,
    row_states: tl.tensor,
    requests: tl.tensor,
    request_starts: tl.tensor,
    positions: tl.tensor,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    TAPS: tl.constexpr,
    MAX_DRAFTS: tl.constexpr,
    STATE_SIZE: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Write the ring and the count of tokens, after a request's last row and for a snapshot.

    Grid: rows, tiles of inputs.
    """
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * KEY_DIM + HEADS * VALUE_DIM
    INPUTS: tl.constexpr = CHANNELS + 2 * HEADS
    WIDTH: tl.constexpr = INPUTS + HEADS * VALUE_DIM
    RING: tl.constexpr = TAPS + MAX_DRAFTS
    row = tl.program_id(0)
    request = tl.load(requests + row)
    if request >= 0:
        first = tl.load(request_starts + request)
        position = tl.load(positions + first)
        end = position + row + 1 - first
        is_last = row + 1 == tl.load(request_starts + request + 1)
        inputs = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
        inside = inputs < INPUTS
        new = projected + first.to(tl.int64) * WIDTH + inputs
        new += tl.where(inputs < CHANNELS, 0, HEADS * VALUE_DIM)
        rings = states + HEADS * KEY_DIM * VALUE_DIM
        source = _source_state(rings, row_states, row, STATE_SIZE)
        for is_snapshot in tl.static_range(2):
            if is_snapshot:
                state = tl.load(row_states + 4 * row + _SNAPSHOT)
                tokens = end
            else:
                state = tl.where(is_last, tl.load(row_states + 4 * row + _TARGET), -1)
                tokens = tl.load(row_states + 4 * row + _FIRST_DRAFT)
            if state >= 0:
                ring = rings + state.to(tl.int64) * STATE_SIZE
                tl.store(ring + RING * INPUTS, tokens.to(tl.float32))
                for wanted in range(end - RING, end):
                    x = _read_inputs(
                        new, source + inputs, inside, wanted, position, WIDTH, RING, INPUTS
                    )
                    tl.store(ring + (wanted + RING) % RING * INPUTS + inputs, x, inside)
