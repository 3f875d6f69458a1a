"""The reference back end's gated delta rule, for one request. `interface.DeltaRule` defines it."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from camshaft.workers.backends.interface import DeltaRule


class State(NamedTuple):
    """Views of one layer's part of a recurrent state. The GPU's kernels use this layout too.

    The matrices stop before a step's drafts, whose inputs are in the ring. The next step begins as
    many tokens later as were accepted, and first applies those again.
    """

    matrices: Tensor  # [value heads, key_dim, value_dim]
    ring: Tensor  # the latest inputs, without their gates, by position modulo its length
    tokens: Tensor  # the number of tokens that the matrices have seen

    @classmethod
    def within(cls, floats: Tensor, rule: DeltaRule, max_drafts: int) -> "State":
        matrices = rule.value_heads, rule.key_dim, rule.value_dim
        ring = rule.taps + max_drafts, rule.channels + 2 * rule.value_heads
        sizes = [torch.Size(matrices).numel(), torch.Size(ring).numel(), 1]
        parts = floats[: sum(sizes)].split_with_sizes(sizes)
        return cls(parts[0].view(matrices), parts[1].view(ring), parts[2])


def run_request(
    rule: DeltaRule,
    rows: Tensor,
    position: int,
    first_draft: int,
    source: State,
    target: State,
    snapshots: dict[int, State],
) -> Tensor:
    """Return the outputs of the rows from `position` on. `snapshots` are by number of tokens."""
    heads = rule.value_heads
    kept = len(source.ring)
    end = position + len(rows)
    channels, gates, scalars = rows.split_with_sizes(
        [rule.channels, heads * rule.value_dim, 2 * heads], dim=1
    )
    # The inputs from position `position - kept` on. Before the first token they are zeros.
    inputs = torch.cat([source.ring.roll(-position, 0), torch.cat([channels, scalars], dim=1)])
    inputs[: max(kept - position, 0)] = 0

    def save_ring(state: State, until: int) -> None:
        state.ring[:] = inputs[until - position : until - position + kept].roll(until, 0)

    # A draft model's state may be out of date, which mustn't lead outside the ring.
    accepted = min(max(position - int(source.tokens), 0), position, kept - rule.taps)
    matrices = source.matrices if position else torch.zeros_like(source.matrices)
    outputs = []
    prepared = zip(*_prepare(rule, inputs[kept - accepted - rule.taps + 1 :]), strict=True)
    for tokens, (query, key, value, strength, decay) in enumerate(
        prepared, position - accepted + 1
    ):
        matrices = matrices * decay
        matrices = matrices + key.mT @ (strength * (value - key @ matrices))
        outputs.append(query @ matrices)
        if tokens == first_draft:
            target.matrices[:] = matrices
        if snapshot := snapshots.get(tokens):
            snapshot.matrices[:] = matrices
            snapshot.tokens.fill_(tokens)
            save_ring(snapshot, tokens)
    target.tokens.fill_(first_draft)
    save_ring(target, end)

    stacked = torch.stack(outputs[accepted:])
    normed = functional.rms_norm(stacked, [rule.value_dim], rule.norm.weight, rule.norm.epsilon)
    return normed.flatten(1) * functional.silu(gates)


def _prepare(rule: DeltaRule, inputs: Tensor) -> tuple[Tensor, ...]:
    """Return queries, keys, values, strengths and decays, each as [tokens, value heads, 1, size].

    The first `taps - 1` inputs only serve the convolution.
    """
    heads = rule.value_heads
    keys = rule.key_heads * rule.key_dim
    windows = inputs[:, : rule.channels].unfold(0, rule.taps, 1)
    mixed = functional.silu((windows * rule.convolution.view(rule.taps, -1).T).sum(-1))
    query, key, value = mixed.split_with_sizes([keys, keys, heads * rule.value_dim], dim=1)
    query, key = (
        _unit(x.reshape(len(x), -1, 1, rule.key_dim))[:, rule.key_head_of.long()]
        for x in (query, key)
    )
    strength, decay = inputs[rule.taps - 1 :, rule.channels :].chunk(2, dim=1)
    decay = torch.exp(rule.decay_rates * functional.softplus(decay + rule.decay_biases))
    return (
        query / rule.key_dim**0.5,
        key,
        value.reshape(len(value), heads, 1, -1),
        strength.sigmoid()[..., None, None],
        decay[..., None, None],
    )


def _unit(x: Tensor) -> Tensor:
    return x * torch.rsqrt(x.square().sum(-1, keepdim=True) + 1e-6)
