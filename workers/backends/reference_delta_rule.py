"""The reference back end's gated delta rule, for one request. `interface.DeltaRule` defines it."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from camshaft.protocol.model_config import StateSpec
from camshaft.workers.backends.interface import DeltaRule

_INPUTS_KEPT = 128  # more than a convolution and a step's drafts together


class State(NamedTuple):
    tokens: int  # the number of tokens that `matrices` have seen
    matrices: Tensor  # [value heads, key_dim, value_dim]
    inputs: dict[int, Tensor]  # recent input rows, by position. From `tokens` on they were drafts


def run_request(
    rule: DeltaRule, rows: Tensor, position: int, source: State | None
) -> tuple[Tensor, list[State]]:
    """Return the rows' outputs, and the states before the first row and after each row."""
    state = source or State(
        position, torch.zeros(rule.value_heads, rule.key_dim, rule.value_dim), {}
    )
    inputs = {n: row for n, row in state.inputs.items() if position - _INPUTS_KEPT <= n < position}
    state = state._replace(inputs=inputs | dict(enumerate(rows, position)))
    while state.tokens < position and state.tokens in inputs:  # drafts that were accepted
        state = _advance(rule, state)[1]
    outputs = []
    states = [state._replace(tokens=position)]
    for _ in rows:
        output, state = _advance(rule, states[-1])
        outputs.append(output)
        states.append(state)
    return torch.stack(outputs), states


def pack_snapshot(spec: StateSpec, state: State, floats: Tensor) -> None:
    """Lay out a state's position, its matrices, and the inputs that its convolution still needs."""
    matrices, inputs = _divide(spec, floats)
    floats[0] = state.tokens
    matrices[:] = state.matrices
    inputs.zero_()
    for position, row in enumerate(inputs, state.tokens - len(inputs)):
        channels = state.inputs[position][: len(row)]
        row[: len(channels)] = channels


def unpack_snapshot(spec: StateSpec, floats: Tensor) -> State:
    matrices, inputs = _divide(spec, floats)
    tokens = int(floats[0])
    return State(tokens, matrices.clone(), dict(enumerate(inputs.clone(), tokens - len(inputs))))


def _divide(spec: StateSpec, floats: Tensor) -> tuple[Tensor, Tensor]:
    end = 1 + spec.heads * spec.key_dim * spec.value_dim
    width = spec.heads * (2 * spec.key_dim + spec.value_dim)  # at least the convolution's channels
    inputs = floats[end : end + (spec.taps - 1) * width]
    return floats[1:end].view(spec.heads, spec.key_dim, -1), inputs.view(-1, width)


def _advance(rule: DeltaRule, state: State) -> tuple[Tensor, State]:
    heads = rule.value_heads
    row = state.inputs[state.tokens]
    keys = rule.key_heads * rule.key_dim
    values = heads * rule.value_dim
    channels = 2 * keys + values
    seen = range(state.tokens + 1 - rule.taps, state.tokens + 1)
    window = torch.stack([state.inputs.get(n, torch.zeros_like(row))[:channels] for n in seen])
    mixed = functional.silu((window * rule.convolution.view(rule.taps, -1)).sum(0))
    query, key, value = mixed.split_with_sizes([keys, keys, values])
    query, key = (
        _unit(x.view(-1, rule.key_dim))[rule.key_head_of.long(), None] for x in (query, key)
    )
    gate, strength, decay = row[channels:].split_with_sizes([values, heads, heads])

    kept = torch.exp(rule.decay_rates * functional.softplus(decay + rule.decay_biases))
    matrices = state.matrices * kept[:, None, None]
    change = strength.sigmoid()[:, None, None] * (value.view(heads, 1, -1) - key @ matrices)
    matrices = matrices + key.transpose(1, 2) @ change
    output = query @ matrices / rule.key_dim**0.5
    output = functional.rms_norm(output, [rule.value_dim], rule.norm.weight, rule.norm.epsilon)
    return output.flatten() * functional.silu(gate), State(state.tokens + 1, matrices, state.inputs)


def _unit(x: Tensor) -> Tensor:
    return x * torch.rsqrt(x.square().sum(-1, keepdim=True) + 1e-6)
