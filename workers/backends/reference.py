"""The back end that the others are tested against: plain torch in float32, written to be read."""

from itertools import pairwise

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from camshaft.config import EngineConfig
from camshaft.protocol.model_config import ModelConfig
from camshaft.protocol.sharding import threads_for
from camshaft.workers.backends.interface import (
    Activation,
    Attention,
    Backend,
    Batch,
    Finished,
    Norm,
    Samples,
)
from camshaft.workers.backends.reference_sampler import sample_row
from camshaft.workers.memory import lazy_zeros
from camshaft.workers.ranks.group import Group
from camshaft.workers.slots import SlotTables
from camshaft.workers.weights.matrices import Stored, Weight, stack

Linear = tuple[Tensor, Tensor | None]


class ReferenceBackend(Backend):
    batch: Batch

    def __init__(self, config: EngineConfig, shape: ModelConfig, group: Group) -> None:
        super().__init__(config, shape, group)
        torch.set_num_threads(threads_for(config))
        self.kv_bytes_per_token = 4 * shape.num_hidden_layers * 2 * self.kv_heads * shape.head_dim

    def prepare(self, tables: SlotTables, num_blocks: int, num_host_blocks: int) -> None:
        self._tables = tables
        shape, places = self.shape, num_blocks * self.config.block_size
        cache_shape = shape.num_hidden_layers, 2, places, self.kv_heads, shape.head_dim
        self.cache = torch.from_numpy(lazy_zeros(cache_shape, np.float32))

    @torch.inference_mode()
    def launch(self, batch: Batch) -> Finished:
        self.batch = batch
        logits = self.linear(self.model.forward(), self.model.head)
        logits = self.group.join_columns(logits, self.vocabulary_widths)
        samples = Samples.allocate(len(batch.output_rows), self.config.max_logprobs)
        for index, row in enumerate(batch.output_rows):
            slot, position = int(batch.slots[row]), int(batch.positions[row]) + 1
            sample_row(
                logits[index], self._tables, slot, position, samples, index, batch.masks.get(index)
            )
        return Finished(samples)

    def load_parameter(self, vector: Weight) -> Tensor:
        return torch.from_numpy(vector.astype(np.float32))

    def load_matrix(self, parts: list[Stored], bias: Weight | None = None) -> Linear:
        weight = self.load_parameter(stack(parts))
        return weight, None if bias is None else self.load_parameter(bias)

    def embed(self, table: Linear, scale: float) -> Tensor:
        tokens = torch.from_numpy(self._tables.tokens[self.batch.slots, self.batch.positions])
        rows = tokens - self.shard.vocabulary.start
        clamped = rows.clamp(0, len(table[0]) - 1)
        return table[0][clamped] * scale * (clamped == rows)[:, None]

    def embed_positions(self, table: Linear) -> Tensor:
        return table[0][torch.from_numpy(self.batch.positions)]

    def rotary_angles(self, frequencies: Tensor) -> Tensor:
        angles = torch.from_numpy(self.batch.positions)[:, None] * frequencies
        return torch.cat([angles.cos(), angles.sin()], dim=-1)

    def normalize(self, x: Tensor, norm: Norm) -> Tensor:
        if norm.bias is None:
            return functional.rms_norm(x, norm.weight.shape, norm.weight, norm.epsilon)
        return functional.layer_norm(x, norm.weight.shape, *norm)

    def linear(self, x: Tensor, matrix: Linear) -> Tensor:
        return functional.linear(x, *matrix)

    def add(self, residual: Tensor, x: Tensor) -> Tensor:
        return residual + x

    def activated_linear(self, x: Tensor, matrix: Linear, activation: Activation) -> Tensor:
        return _activate(self.linear(x, matrix), activation)

    def gated_linear(self, x: Tensor, matrix: Linear, activation: Activation) -> Tensor:
        gate, up = self.linear(x, matrix).chunk(2, dim=-1)
        return _activate(gate, activation) * up

    def keep_output_rows(self, x: Tensor) -> Tensor:
        return x[torch.from_numpy(self.batch.output_rows)]

    def attend(self, qkv: Tensor, angles: Tensor | None, attention: Attention) -> Tensor:
        batch, heads = self.batch, [self.heads, self.kv_heads, self.kv_heads]
        by_head = qkv.view(len(qkv), -1, self.shape.head_dim)  # [rows, heads, head_dim]
        queries, keys, values = by_head.split_with_sizes(heads, 1)
        if attention.query_norm and attention.key_norm:
            queries = self.normalize(queries, attention.query_norm)
            keys = self.normalize(keys, attention.key_norm)
        if angles is not None:
            queries, keys = _rotate(queries, angles), _rotate(keys, angles)
        key_cache, value_cache = self.cache[attention.layer]
        attended, block_size = [], self.config.block_size
        for first, end in pairwise(batch.request_starts):
            positions = torch.from_numpy(batch.positions[first:end])
            context = torch.arange(int(positions[-1]) + 1)
            blocks = torch.from_numpy(self._tables.blocks[batch.slots[first]])
            places = blocks[context // block_size] * block_size + context % block_size
            key_cache[places[positions]] = keys[first:end]
            value_cache[places[positions]] = values[first:end]
            distances = positions[:, None] - context
            by_head = functional.scaled_dot_product_attention(
                queries[first:end].transpose(0, 1),
                key_cache[places].transpose(0, 1),
                value_cache[places].transpose(0, 1),
                attn_mask=(distances >= 0) & (distances < (attention.window or len(context))),
                scale=attention.scale,
                enable_gqa=True,
            )
            attended.append(by_head.transpose(0, 1).flatten(1))
        return torch.cat(attended)


def _activate(x: Tensor, activation: Activation) -> Tensor:
    return x * torch.sigmoid(activation.slope * x + activation.cubic * x**3)


def _rotate(x: Tensor, angles: Tensor) -> Tensor:
    cos, sin = angles[:, None].chunk(2, dim=-1)
    low, high = x.chunk(2, dim=-1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1)
