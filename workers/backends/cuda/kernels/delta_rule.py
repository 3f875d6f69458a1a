"""The gated delta rule, token by token. A program is one value head of one request.

A head's part of a state is the number of tokens that its matrix has seen, the matrix, and a ring of
the latest inputs by position. The matrix stops before a step's drafts, whose inputs are in the
ring. The next step begins as many tokens later as were accepted, and first applies those again.
"""

import triton
import triton.language as tl


@triton.jit
def _read_inputs(
    rows: tl.tensor,  # pointers to some columns of the request's first row
    ring: tl.tensor,  # pointers to the same columns in the source state's ring
    inside: tl.tensor,
    wanted: tl.tensor,
    position: tl.tensor,
    WIDTH: tl.constexpr,
    RING: tl.constexpr,
    INPUT: tl.constexpr,
) -> tl.tensor:
    """Read the input at position `wanted`: from the ring if it is before the step's `position`.

    Before the sequence's first token, inputs are zeros.
    """
    wanted += tl.zeros(inside.shape, tl.int32)  # the interpreter can't mask with a scalar
    new = tl.load(rows + (wanted - position) * WIDTH, inside & (wanted >= position), 0.0)
    is_old = (wanted >= 0) & (wanted < position)
    return new.to(tl.float32) + tl.load(ring + (wanted + RING) % RING * INPUT, inside & is_old, 0.0)


@triton.jit
def _convolve(
    rows: tl.tensor,
    ring: tl.tensor,
    inside: tl.tensor,
    weights: tl.tensor,
    now: tl.tensor,
    position: tl.tensor,
    WIDTH: tl.constexpr,
    RING: tl.constexpr,
    INPUT: tl.constexpr,
    TAPS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> tl.tensor:
    """Apply the causal convolution and SiLU at position `now`."""
    total = tl.zeros(inside.shape, tl.float32)
    for tap in tl.static_range(TAPS):
        x = _read_inputs(rows, ring, inside, now + tap + 1 - TAPS, position, WIDTH, RING, INPUT)
        total += x * tl.load(weights + tap * CHANNELS, inside, 0.0)
    return total * tl.sigmoid(total)


@triton.jit
def _write_ring(
    target: tl.tensor,
    rows: tl.tensor,  # this head's input, as in `_read_inputs`
    ring: tl.tensor,
    inside: tl.tensor,
    end: tl.tensor,
    position: tl.tensor,
    WIDTH: tl.constexpr,
    RING: tl.constexpr,
    INPUT: tl.constexpr,
) -> None:
    """Save the RING inputs before position `end`."""
    for wanted in range(end - RING, end):
        x = _read_inputs(rows, ring, inside, wanted, position, WIDTH, RING, INPUT)
        tl.store(target + (wanted + RING) % RING * INPUT, x, inside)


@triton.jit
def run_heads(
    projected: tl.tensor,
    target: tl.tensor,
    states: tl.tensor,  # starting at this layer's part of the first state
    request_starts: tl.tensor,
    positions: tl.tensor,
    source_states: tl.tensor,  # these four are the columns of `Batch.states`
    target_states: tl.tensor,
    first_drafts: tl.tensor,
    snapshots: tl.tensor,
    key_head_of: tl.tensor,
    convolution: tl.tensor,
    decay_rates: tl.tensor,
    decay_biases: tl.tensor,
    norm: tl.tensor,
    epsilon: tl.float32,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    TAPS: tl.constexpr,
    MAX_DRAFTS: tl.constexpr,
    STATE_SIZE: tl.constexpr,
    HEAD_STATE_SIZE: tl.constexpr,
    PADDED_KEY_DIM: tl.constexpr,
    PADDED_VALUE_DIM: tl.constexpr,
    PADDED_INPUT: tl.constexpr,
) -> None:
    """Run one head through a request's rows, as `DeltaRule` says. Grid: requests, value heads."""
    KEYS: tl.constexpr = KEY_HEADS * KEY_DIM
    CHANNELS: tl.constexpr = 2 * KEYS + HEADS * VALUE_DIM
    SCALARS: tl.constexpr = CHANNELS + HEADS * VALUE_DIM
    WIDTH: tl.constexpr = SCALARS + 2 * HEADS
    RING: tl.constexpr = TAPS + MAX_DRAFTS
    INPUT: tl.constexpr = 2 * KEY_DIM + VALUE_DIM + 2
    RING_START: tl.constexpr = 1 + KEY_DIM * VALUE_DIM
    request = tl.program_id(0)
    head = tl.program_id(1)
    first = tl.load(request_starts + request)
    end = tl.load(request_starts + request + 1)
    position = tl.load(positions + first)
    first_draft = tl.load(first_drafts + first)
    states += head * HEAD_STATE_SIZE
    source_state = states + tl.maximum(tl.load(source_states + first), 0).to(tl.int64) * STATE_SIZE
    target_state = states + tl.load(target_states + first).to(tl.int64) * STATE_SIZE
    rows = projected + first.to(tl.int64) * WIDTH
    ring = source_state + RING_START

    # Where the parts of this head's input are in a row. The ring has them one after another.
    ks = tl.arange(0, PADDED_KEY_DIM)
    vs = tl.arange(0, PADDED_VALUE_DIM)
    every = tl.arange(0, PADDED_INPUT)
    is_key = ks < KEY_DIM
    is_value = vs < VALUE_DIM
    is_input = every < INPUT
    pair = tl.arange(0, 2)  # the strength and the decay
    query_at = tl.load(key_head_of + head).to(tl.int32) * KEY_DIM
    key_at = KEYS + query_at
    value_at = 2 * KEYS + head * VALUE_DIM
    columns = tl.where(every < KEY_DIM, query_at + every, key_at + every - KEY_DIM)
    columns = tl.where(every < 2 * KEY_DIM, columns, value_at + every - 2 * KEY_DIM)
    columns = tl.where(every < INPUT - 2, columns, SCALARS + (every - INPUT + 2) * HEADS + head)
    cells = 1 + ks[:, None] * VALUE_DIM + vs[None, :]
    is_cell = is_key[:, None] & is_value[None, :]

    matrix = tl.load(source_state + cells, is_cell & (tl.zeros_like(cells) < position), 0.0)
    # A draft model's state may be out of date, which mustn't lead outside the ring.
    accepted = position - tl.load(source_state).to(tl.int32, bitcast=True)
    accepted = tl.maximum(tl.minimum(tl.minimum(accepted, position), MAX_DRAFTS), 0)
    for row in range(first - accepted, end):
        now = position + row - first
        query = _convolve(
            rows + query_at + ks, ring + ks, is_key, convolution + query_at + ks,
            now, position, WIDTH, RING, INPUT, TAPS, CHANNELS,
        )  # fmt: skip
        key = _convolve(
            rows + key_at + ks, ring + KEY_DIM + ks, is_key, convolution + key_at + ks,
            now, position, WIDTH, RING, INPUT, TAPS, CHANNELS,
        )  # fmt: skip
        value = _convolve(
            rows + value_at + vs, ring + 2 * KEY_DIM + vs, is_value, convolution + value_at + vs,
            now, position, WIDTH, RING, INPUT, TAPS, CHANNELS,
        )  # fmt: skip
        query *= tl.rsqrt((tl.sum(query * query, 0) + 1e-6) * KEY_DIM)
        key *= tl.rsqrt(tl.sum(key * key, 0) + 1e-6)
        scalars = _read_inputs(
            rows + SCALARS + pair * HEADS + head, ring + INPUT - 2 + pair, pair < 2,
            now, position, WIDTH, RING, INPUT,
        )  # fmt: skip
        strength = tl.sum(tl.where(pair == 0, scalars, 0.0), 0)
        decay = tl.sum(tl.where(pair == 1, scalars, 0.0), 0) + tl.load(decay_biases + head)
        softplus = tl.maximum(decay, 0.0) + tl.log(1 + tl.exp(-tl.abs(decay)))
        matrix *= tl.exp(tl.load(decay_rates + head) * softplus)
        change = tl.sigmoid(strength) * (value - tl.sum(key[:, None] * matrix, 0))
        matrix += key[:, None] * change[None, :]
        if now + 1 == first_draft:
            tl.store(target_state + cells, matrix, is_cell)
        if row >= first:
            output = tl.sum(query[:, None] * matrix, 0)
            output *= tl.rsqrt(tl.sum(output * output, 0) / VALUE_DIM + epsilon)
            gates = rows + (row - first) * WIDTH + CHANNELS + head * VALUE_DIM
            gate = tl.load(gates + vs, is_value, 0.0).to(tl.float32)
            output *= tl.load(norm + vs, is_value, 0.0) * gate * tl.sigmoid(gate)
            place = ((first.to(tl.int64) + row - first) * HEADS + head) * VALUE_DIM
            tl.store(target + place + vs, output, is_value)
            snapshot_index = tl.load(snapshots + row)
            if snapshot_index >= 0:
                snapshot = states + snapshot_index.to(tl.int64) * STATE_SIZE
                tl.store(snapshot, (now + 1).to(tl.float32, bitcast=True))
                tl.store(snapshot + cells, matrix, is_cell)
                _write_ring(
                    snapshot + RING_START + every, rows + columns, ring + every, is_input,
                    now + 1, position, WIDTH, RING, INPUT,
                )  # fmt: skip
    tl.debug_barrier()  # in a draft model's later turns, the source is the target
    tl.store(target_state, first_draft.to(tl.float32, bitcast=True))
    _write_ring(
        target_state + RING_START + every, rows + columns, ring + every, is_input,
        position + end - first, position, WIDTH, RING, INPUT,
    )  # fmt: skip
