"""The back end that the others are tested against: plain torch in float32, written to be read."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from camshaft.protocol.cache_groups import NO_BLOCK
from camshaft.protocol.model_config import StateSpec
from camshaft.protocol.sharding import threads_for
from camshaft.workers.backends.batch import SNAPSHOT, Batch, Finished, Samples, Vectors
from camshaft.workers.backends.interface import (
    Activation,
    Attention,
    Backend,
    Bytes,
    DeltaRule,
    Experts,
    Norm,
)
from camshaft.workers.backends.reference_delta_rule import (
    State,
    pack_snapshot,
    run_request,
    unpack_snapshot,
)
from camshaft.workers.backends.reference_sampler import sample_row
from camshaft.workers.capacity import CacheSize
from camshaft.workers.memory import lazy_zeros
from camshaft.workers.slots import SlotTables
from camshaft.workers.weights.matrices import Stored, Weight, stack

Linear = tuple[Tensor, Tensor | None]


class ReferenceBackend(Backend):
    batch: Batch

    def prepare(self, tables: SlotTables, size: CacheSize) -> None:
        torch.set_num_threads(threads_for(self.config))
        self._tables = tables
        places = size.blocks * self.config.block_size
        self.cache = torch.from_numpy(lazy_zeros((places, self.layout.token_size), np.float32))
        self._states: dict[tuple[int, int], State] = {}  # by layer and state

    @torch.inference_mode()
    def launch(self, batch: Batch) -> Finished[Samples]:
        self.batch = batch
        logits = self.linear(self.model.forward(), self.model.head)
        if cap := self.shape.final_logit_softcapping:
            logits = cap * torch.tanh(logits / cap)
        logits = self.communicator.all_gather_columns(logits, self.vocabulary_widths)
        samples = Samples.allocate(len(batch.output_rows), self.config.max_logprobs)
        for index, row in enumerate(batch.output_rows):
            slot = int(batch.slots[row])
            position = int(batch.positions[row]) + 1
            sample_row(
                logits[index], self._tables, slot, position, samples, index, batch.masks.get(index)
            )
        return Finished(samples)

    @torch.inference_mode()
    def launch_pooling(self, batch: Batch) -> Finished[Vectors]:
        self.batch = batch
        return Finished(self.model.forward().numpy())

    def describe_device(self) -> str:
        return f"{torch.__version__} {torch.backends.cpu.get_cpu_capability()}"

    def export_block(self, block: int, is_state: bool, target: Bytes) -> None:
        floats = torch.from_numpy(target.view(np.float32))
        if not is_state:
            floats[:] = self.cache.view(-1, len(floats))[block]
        for layer, spec, part in self._state_parts(floats) if is_state else ():
            pack_snapshot(spec, self._states[layer, block], part)

    def import_block(self, block: int, is_state: bool, source: Bytes) -> None:
        floats = torch.from_numpy(source.view(np.float32))
        if not is_state:
            self.cache.view(-1, len(floats))[block] = floats
        for layer, spec, part in self._state_parts(floats) if is_state else ():
            self._states[layer, block] = unpack_snapshot(spec, part)

    def _state_parts(self, floats: Tensor) -> Iterator[tuple[int, StateSpec, Tensor]]:
        for layer, offset in self.layout.state_offsets.items():
            spec = self.shape.layers[layer].mixer.cache_spec(self.shard)
            assert isinstance(spec, StateSpec)
            yield layer, spec, floats[offset:]

    def load_parameter(self, vector: Weight) -> Tensor:
        return torch.from_numpy(vector.astype(np.float32))

    def load_matrix(self, parts: list[Stored], bias: Weight | None = None) -> Linear:
        weight = self.load_parameter(stack(parts))
        return weight, None if bias is None else self.load_parameter(bias)

    def load_experts(self, parts: list[Stored], count: int) -> Tensor:
        stacks = [
            torch.unflatten(self.load_parameter(stack([part])), 0, (count, -1)) for part in parts
        ]
        return torch.cat(stacks, dim=1)

    def embed(self, table: Linear, scale: float) -> Tensor:
        tokens = torch.from_numpy(self._tables.tokens[self.batch.slots, self.batch.positions])
        rows = tokens - self.vocabulary.start
        clamped = rows.clamp(0, len(table[0]) - 1)
        return table[0][clamped] * scale * (clamped == rows)[:, None]

    def embed_positions(self, table: Linear) -> Tensor:
        return table[0][torch.from_numpy(self.batch.positions)]

    def embed_segments(self, table: Linear) -> Tensor:
        return table[0][torch.from_numpy(self.batch.segments)]

    def rotary_angles(self, frequencies: Tensor, scale: float) -> Tensor:
        angles = torch.from_numpy(self.batch.positions)[:, None] * frequencies
        return torch.cat([angles.cos(), angles.sin()], dim=-1) * scale

    def normalize(self, x: Tensor, norm: Norm) -> Tensor:
        if norm.bias is None:
            return functional.rms_norm(x, norm.weight.shape, norm.weight, norm.epsilon)
        return functional.layer_norm(x, norm.weight.shape, *norm)

    def linear(self, x: Tensor, matrix: Linear) -> Tensor:
        return functional.linear(x, *matrix)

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

    def activated_linear(self, x: Tensor, matrix: Linear, activation: Activation) -> Tensor:
        return _activate(self.linear(x, matrix), activation)

    def tanh_linear(self, x: Tensor, matrix: Linear) -> Tensor:
        return self.linear(x, matrix).tanh()

    def gated_linear(self, x: Tensor, matrix: Linear, activation: Activation) -> Tensor:
        gate, up = self.linear(x, matrix).chunk(2, dim=-1)
        return _activate(gate, activation) * up

    def keep_output_rows(self, x: Tensor) -> Tensor:
        return x[torch.from_numpy(self.batch.output_rows)]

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
            inner = self.gated_linear(
                x[rows], (experts.gate_and_up[expert], None), experts.activation
            )
            results[rows, places] = self.linear(inner, (experts.down[expert], None))
        return torch.sum(results * (weights * experts.scales[chosen])[..., None], 1)

    def delta_rule(self, projected: Tensor, rule: DeltaRule) -> Tensor:
        batch = self.batch
        results = []
        for first, end in pairwise(batch.request_starts):
            position = int(batch.positions[first])
            source, target, first_draft, _ = batch.states[first].tolist()
            before = self._states.get((rule.layer, source)) if position else None
            outputs, states = run_request(rule, projected[first:end], position, before)
            results.append(outputs)
            kept = states[first_draft - position]._replace(inputs=states[-1].inputs)
            self._states[rule.layer, target] = kept
            snapshots = batch.states[first:end, SNAPSHOT].tolist()
            for snapshot, state in zip(snapshots, states[1:], strict=True):
                if snapshot != NO_BLOCK:
                    self._states[rule.layer, snapshot] = state
        return torch.cat(results)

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
        group, offset = self.layout.kv[attention.layer]
        layer_cache = self.cache[:, offset : offset + self.kv_size(attention.kv_heads, dim)]
        key_cache, value_cache = torch.unflatten(layer_cache, 1, (2, -1, dim)).unbind(1)
        attended = []
        for first, end in pairwise(batch.request_starts):
            positions = torch.from_numpy(batch.positions[first:end])
            window = attention.window or int(positions[-1]) + 1
            context = torch.arange(max(int(positions[0]) + 1 - window, 0), int(positions[-1]) + 1)
            places = self._find_places(batch.slots[first], group, context)
            if attention.stores_kv:
                key_cache[places[first - end :]] = keys[first:end]
                value_cache[places[first - end :]] = values[first:end]
            distances = torch.from_numpy(batch.horizons[first:end])[:, None] - context
            by_head = functional.scaled_dot_product_attention(
                queries[first:end].transpose(0, 1),
                key_cache[places].transpose(0, 1),
                value_cache[places].transpose(0, 1),
                attn_mask=(distances >= 0) & (distances < window),
                scale=attention.scale,
                enable_gqa=True,
            )
            attended.append(by_head.transpose(0, 1).flatten(1))
        return torch.cat(attended)

    def _find_places(self, slot: int, group: int, positions: Tensor) -> Tensor:
        size = self.config.block_size
        groups = self.cache_groups.count
        blocks = torch.from_numpy(self._tables.blocks[slot])[group::groups]
        return blocks[positions // size] * size + positions % size


def _activate(x: Tensor, activation: Activation) -> Tensor:
    if activation.is_exact_gelu:
        return functional.gelu(x)
    return x * torch.sigmoid(activation.slope * x + activation.cubic * x**3)


def _rotate(x: Tensor, angles: Tensor) -> Tensor:
    cos, sin = angles[:, None].chunk(2, dim=-1)
    low, high, rest = x.tensor_split([cos.shape[-1], angles.shape[-1]], dim=-1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin, rest], dim=-1)
