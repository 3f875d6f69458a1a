"""The back end that the others are tested against: plain torch in float32, written to be read.

A GPU runs these same operations, to check its kernels and in place of any that fail. So they keep
to `device`, and work in pieces where a large step's temporaries wouldn't fit.
"""

from collections.abc import Callable, Iterable
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from camshaft.protocol.cache_groups import NO_BLOCK
from camshaft.protocol.sharding import threads_for
from camshaft.workers.backends.batch import NOT_GIVEN, SNAPSHOT, Batch, Finished, Samples, Vectors
from camshaft.workers.backends.interface import (
    Activation,
    Attention,
    Backend,
    Bytes,
    Convolution,
    DeltaRule,
    Experts,
    Matrix,
    Norm,
    Stage,
)
from camshaft.workers.backends.low_rank import Banded, Factors, in_order, to_bands
from camshaft.workers.backends.reference_delta_rule import State, run_request
from camshaft.workers.backends.reference_sampler import sample_row
from camshaft.workers.capacity import CacheSize
from camshaft.workers.memory import lazy_zeros
from camshaft.workers.slots import SlotTables
from camshaft.workers.weights.matrices import Stored, Weight, stack

Linear = tuple[Tensor, Tensor | None]
LogitsOf = Callable[[slice], Tensor]  # computes the logits of some of a step's output rows

LOGIT_ROWS = 256  # sampled at a time, which bounds the memory that logits take
_SCORES_AT_ONCE = 1 << 26  # in attention


class ReferenceBackend(Backend):
    device = torch.device("cpu")
    batch: Batch
    tables: SlotTables
    cache: Tensor  # [blocks, block_size, for each layer of a group: keys and values]
    states: Tensor  # [states, floats]

    def prepare(self, tables: SlotTables, size: CacheSize) -> None:
        torch.set_num_threads(threads_for(self.config))
        self.tables = tables
        cache = size.blocks, self.config.block_size, self.layout.token_size
        states = size.groups.num_states, self.layout.state_size
        self.cache = torch.from_numpy(lazy_zeros(cache, np.float32))
        self.states = torch.from_numpy(lazy_zeros(states, np.float32))

    @torch.inference_mode()
    def launch(self, batch: Batch) -> Finished[Samples]:
        self.batch = batch
        hidden = self.model.forward()
        return self.sample(batch, lambda rows: self._logits(hidden[rows]))

    @torch.inference_mode()
    def launch_pooling(self, batch: Batch) -> Finished[Vectors]:
        self.batch = batch
        return Finished(self.model.forward().numpy())

    def new_rows(self, count: int, width: int) -> Tensor:
        return torch.empty(count, width, device=self.device)

    @torch.inference_mode()
    def run_stage(self, stage: Stage, batch: Batch) -> Tensor:
        self.batch = batch
        return stage()  # type: ignore[no-any-return]

    def sample(self, batch: Batch, logits_of: LogitsOf) -> Finished[Samples]:
        samples = Samples.allocate(len(batch.output_rows), self.config.max_logprobs)
        for first in range(0, len(batch.output_rows), LOGIT_ROWS):
            for index, logits in enumerate(logits_of(slice(first, first + LOGIT_ROWS)), first):
                row = batch.output_rows[index]
                slot = int(batch.slots[row])
                position = int(batch.positions[row]) + 1
                mask = batch.masks.get(index)
                sample_row(logits.float(), self.tables, slot, position, samples, index, mask)
        return Finished(samples)

    def _logits(self, hidden: Tensor) -> Tensor:
        logits = self.linear(hidden, self.model.head)
        if cap := self.shape.final_logit_softcapping:
            logits = cap * torch.tanh(logits / cap)
        whole: Tensor = self.communicator.all_gather_columns(logits, self.vocabulary_widths)
        return whole

    def describe_device(self) -> str:
        return f"{torch.__version__} {torch.backends.cpu.get_cpu_capability()}"

    def export_block(self, block: int, is_state: bool, target: Bytes) -> None:
        torch.from_numpy(target).copy_(self.bytes_of(block, is_state))

    def import_block(self, block: int, is_state: bool, source: Bytes) -> None:
        self.bytes_of(block, is_state).copy_(torch.from_numpy(source))

    def bytes_of(self, block: int, is_state: bool) -> Tensor:
        return (self.states if is_state else self.cache)[block].view(-1).view(torch.uint8)

    def _tensor(self, array: NDArray[Any]) -> Tensor:
        return torch.from_numpy(array).to(self.device)

    def load_parameter(self, vector: Weight) -> Tensor:
        return torch.from_numpy(vector.astype(np.float32))

    def load_matrix(self, parts: list[Stored], bias: Weight | None = None) -> Linear:
        weight = self.load_parameter(stack(parts))
        return weight, None if bias is None else self.load_parameter(bias)

    def load_experts(self, parts: list[Stored], count: int, bias: Weight | None = None) -> Linear:
        stacks = [
            torch.unflatten(self.load_parameter(stack([part])), 0, (count, -1)) for part in parts
        ]
        return torch.cat(stacks, dim=1), None if bias is None else self.load_parameter(
            np.hstack(list(bias))
        )

    def one_expert(self, matrices: Matrix, expert: int) -> Matrix:
        return tuple(None if each is None else each[expert] for each in matrices)

    def look_up(self, indexes: Tensor, table: Matrix) -> Tensor:
        rows: Tensor = table[0][indexes]
        return rows

    def embed(self, table: Linear, scale: float) -> Tensor:
        tokens = self._tensor(self.tables.tokens[self.batch.slots, self.batch.positions])
        rows = tokens - self.vocabulary.start
        clamped = rows.clamp(0, len(self.vocabulary) - 1)
        return self.look_up(clamped, table) * scale * (clamped == rows)[:, None]

    def embed_positions(self, table: Linear) -> Tensor:
        return self.look_up(self._tensor(self.batch.positions), table)

    def embed_segments(self, table: Linear) -> Tensor:
        return self.look_up(self._tensor(self.batch.segments), table)

    def rotary_angles(self, frequencies: Tensor, scale: float, axes: Tensor | None) -> Tensor:
        positions = self._tensor(self.batch.positions)[:, None]
        if axes is not None and self.batch.coordinates is not None:
            positions = self._tensor(self.batch.coordinates)[:, axes.long()]
        angles = positions * frequencies
        return torch.cat([angles.cos(), angles.sin()], dim=-1) * scale

    def given(self, first: int, width: int) -> Tensor:
        columns = self.batch.given[:, first : first + width]
        return torch.as_tensor(columns, device=self.device).clone()

    def overlay(self, x: Tensor, first: int, adds: bool) -> Tensor:
        if self.batch.given_rows is not None:
            rows = self._tensor(np.flatnonzero(self.batch.given_rows != NOT_GIVEN))
            values = self.given(first, x.shape[1]).to(x.dtype)
            x[rows] = x[rows] + values if adds else values
        return x

    def clamp(self, x: Tensor, lows: Tensor, highs: Tensor) -> Tensor:
        return x.clamp_(lows.to(x.dtype), highs.to(x.dtype))

    def gate(self, gate_and_up: Tensor, activation: Activation) -> Tensor:
        return self.activate(gate_and_up, activation, is_gated=True)

    def normalize(self, x: Tensor, norm: Norm) -> Tensor:
        if norm.bias is None:
            return functional.rms_norm(x, norm.weight.shape, norm.weight, norm.epsilon)
        return functional.layer_norm(x, norm.weight.shape, *norm)

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        product = functional.linear(x, *matrix)
        index = self.adaptable_indexes.get(id(matrix))
        if index is None or not self.batch.adapters:
            return product
        return self.add_low_rank(product, x, index)

    def load_adapter(self, factors: Iterable[list[Factors]]) -> list[Banded | None]:
        return [
            Banded(*map(self._tensor, to_bands(parts, in_order(parts, 1)))) if parts else None
            for parts in factors
        ]

    def add_low_rank(self, product: Tensor, x: Tensor, index: int) -> Tensor:
        """Add each row's adapter's term for one of `adaptables`."""
        batch = self.batch
        starts = batch.request_starts
        if len(x) != len(batch.slots):  # the last layer keeps only the output rows
            starts = np.searchsorted(batch.output_rows, starts).tolist()
        product = product.clone()
        for adapter, (first, end) in zip(batch.adapters or (), pairwise(starts), strict=True):
            if adapter and first < end and (banded := adapter[index]):
                bands = banded.starts[:, None] + torch.arange(banded.b.shape[1], device=x.device)
                shrunk = functional.linear(x[first:end], banded.a.float())
                terms = torch.einsum("rgw,gwo->rgo", shrunk[:, bands], banded.b.float())
                product[first:end] += terms.flatten(1)[:, : product.shape[1]]
        return product

    def add(self, residual: Tensor, x: Tensor, scale: float = 1.0) -> Tensor:
        return residual + scale * x

    def scale(self, x: Tensor, factor: float) -> Tensor:
        return x * factor

    def multiply(self, x: Tensor, factors: Tensor) -> Tensor:
        return x * factors

    def multiply_by_sigmoid(self, x: Tensor, gates: Tensor) -> Tensor:
        return x * gates.sigmoid()

    def columns(self, x: Tensor, first: int, count: int) -> Tensor:
        return x[:, first : first + count]

    def activate(self, x: Tensor, activation: Activation, is_gated: bool) -> Tensor:
        """With `is_gated`, the first half of the columns is activated, and multiplies the rest."""
        if is_gated:
            gate, up = x.chunk(2, dim=-1)
            if limit := activation.limit:
                gate = gate.clamp(max=limit)
                up = up.clamp(-limit, limit) + 1
            return self.activate(gate, activation, is_gated=False) * up
        if activation.is_exact_gelu:
            return functional.gelu(x)
        return x * torch.sigmoid(activation.slope * x + activation.cubic * x**3)

    def activated_linear(self, x: Tensor, matrix: Linear, activation: Activation) -> Tensor:
        return self.activate(self.linear(x, matrix), activation, is_gated=False)

    def tanh_linear(self, x: Tensor, matrix: Linear) -> Tensor:
        return self.linear(x, matrix).tanh()

    def gated_linear(self, x: Tensor, matrix: Linear, activation: Activation) -> Tensor:
        return self.activate(self.linear(x, matrix), activation, is_gated=True)

    def keep_output_rows(self, x: Tensor) -> Tensor:
        return x[self._tensor(self.batch.output_rows)]

    def pool(self, x: Tensor, mode: str) -> Tensor:
        inputs = x.tensor_split(self.batch.request_starts[1:-1])
        if mode == "max":
            return torch.stack([rows.amax(0) for rows in inputs])
        power = 1 if mode == "mean" else 0.5
        return torch.stack([rows.sum(0) / len(rows) ** power for rows in inputs])

    def mix_experts(self, x: Tensor, router_logits: Tensor, experts: Experts) -> Tensor:
        chosen = router_logits.argsort(dim=-1, descending=True, stable=True)[:, : experts.chosen]
        weights = router_logits.softmax(-1).gather(1, chosen)
        if experts.normalizes:
            weights /= weights.sum(-1, keepdim=True)
        results = x.new_zeros(*chosen.shape, x.shape[1])
        for expert in set(chosen.flatten().tolist()):
            rows, places = torch.where(chosen == expert)
            gate_and_up = self.one_expert(experts.gate_and_up, expert)
            inner = self.gated_linear(x[rows], gate_and_up, experts.activation)
            results[rows, places] = self.linear(inner, self.one_expert(experts.down, expert))
        return torch.sum(results * (weights * experts.scales[chosen])[..., None], 1)

    def delta_rule(self, projected: Tensor, rule: DeltaRule) -> Tensor:
        batch = self.batch
        offset = self.layout.state_offsets[rule.layer]

        def state(index: int) -> State:
            return State.within(self.states[index, offset:], rule, self.max_drafts)

        results = []
        for first, end in pairwise(batch.request_starts):
            position = int(batch.positions[first])
            source, target, first_draft, _ = batch.states[first].tolist()
            wanted = enumerate(batch.states[first:end, SNAPSHOT].tolist(), position + 1)
            snapshots = {tokens: state(index) for tokens, index in wanted if index != NO_BLOCK}
            states = state(max(source, 0)), state(target), snapshots
            results.append(run_request(rule, projected[first:end], position, first_draft, *states))
        return torch.cat(results)

    def convolve(self, projected: Tensor, convolution: Convolution) -> Tensor:
        batch = self.batch
        layer, channels, taps, weights = convolution
        kept = taps + self.max_drafts
        offset = self.layout.state_offsets[layer]
        rings = torch.unflatten(self.states[:, offset : offset + kept * channels], 1, (kept, -1))
        before, after, x = projected.chunk(3, dim=1)
        results = []
        for first, end in pairwise(batch.request_starts):
            position = int(batch.positions[first])
            source, target, _, _ = batch.states[first].tolist()
            # The inputs from position `position - kept` on. Before the first token they are zeros.
            earlier = rings[max(source, 0)].roll(-position, 0)
            inputs = torch.cat([earlier, before[first:end] * x[first:end]])
            inputs[: max(kept - position, 0)] = 0
            saves = [
                *enumerate(batch.states[first:end, SNAPSHOT].tolist(), 1),
                (end - first, target),
            ]
            for rows, state in saves:
                if state != NO_BLOCK:
                    rings[state] = inputs[rows : rows + kept].roll(position + rows, 0)
            windows = inputs[kept - taps + 1 :].unfold(0, taps, 1)
            results.append((windows * weights.view(taps, -1).T).sum(-1))
        return torch.cat(results) * after

    def attend(self, qkv: Tensor, angles: Tensor | None, attention: Attention) -> Tensor:
        batch = self.batch
        dim = attention.head_dim
        heads = attention.heads
        by_head = qkv.view(len(qkv), -1, dim)  # [rows, heads, head_dim]
        queries = by_head[:, :heads]
        (keys, values) = by_head[:, heads:].tensor_split(2, dim=1)
        if attention.query_norm:
            queries = self.normalize(queries, attention.query_norm)
        if attention.key_norm:
            keys = self.normalize(keys, attention.key_norm)
        if attention.normalizes_values:
            values = functional.rms_norm(values, [dim], eps=self.shape.rms_norm_eps)
        if angles is not None:
            queries = _rotate(queries, angles)
            keys = _rotate(keys, angles)
        queries = queries.to(self.cache.dtype).float()  # a GPU rounds them as it does the keys
        group, offset = self.layout.kv[attention.layer]
        layer_cache = self.cache.flatten(0, 1)[:, offset : offset + 2 * attention.kv_heads * dim]
        key_cache, value_cache = torch.unflatten(layer_cache, 1, (2, -1, dim)).unbind(1)
        if attention.stores_kv:
            places = self._tensor(self.tables.kv_places(batch.slots, batch.positions, group))
            key_cache[places] = keys.to(self.cache.dtype)
            value_cache[places] = values.to(self.cache.dtype)
        if not heads:
            return qkv

        attended = []
        lasts = np.minimum(batch.horizons, batch.positions + attention.lookahead)
        for first, end in pairwise(batch.request_starts):
            earliest = max(int(batch.positions[first]) + 1 - attention.window, 0)
            context = np.arange(earliest, lasts[end - 1] + 1)
            places = self._tensor(self.tables.kv_places(batch.slots[first], context, group))
            kv = key_cache[places].float(), value_cache[places].float()
            at_once = max(_SCORES_AT_ONCE // (heads * len(context)), 1)
            for start in range(first, end, at_once):
                rows = slice(start, min(start + at_once, end))
                seen = map(self._tensor, (batch.positions[rows, None], lasts[rows, None], context))
                attended.append(_attend(attention, queries[rows], *kv, *seen))
        return torch.cat(attended)


def _attend(
    attention: Attention,
    queries: Tensor,  # these three are [rows or tokens, heads, head_dim]
    keys: Tensor,
    values: Tensor,
    positions: Tensor,  # [rows, 1]
    lasts: Tensor,  # the last token that each row sees
    tokens: Tensor,
) -> Tensor:
    by_kv_head = keys.shape[1], -1
    growth = attention.query_growth * (positions // attention.growth_period).log1p()
    queries = torch.unflatten(queries * (attention.scale * (1 + growth[..., None])), 1, by_kv_head)
    scores = torch.einsum("rkqd,tkd->kqrt", queries, keys).flatten(0, 1)
    if cap := attention.score_cap:
        scores = cap * torch.tanh(scores / cap)
    if attention.bias is not None:
        scores += attention.bias.view(len(scores), -1)[
            :, attention.bias_origin + tokens - positions
        ]
    scores.masked_fill_((tokens > lasts) | (tokens <= positions - attention.window), -torch.inf)
    weights = scores.softmax(-1)
    if attention.sinks is not None:
        weights *= (scores.logsumexp(-1) - attention.sinks[:, None]).sigmoid()[..., None]
    return torch.einsum("kqrt,tkd->rkqd", torch.unflatten(weights, 0, by_kv_head), values).flatten(
        1
    )


def _rotate(x: Tensor, angles: Tensor) -> Tensor:
    cos, sin = angles[:, None].chunk(2, dim=-1)
    low, high, rest = x.tensor_split([cos.shape[-1], angles.shape[-1]], dim=-1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin, rest], dim=-1)
