"""The back end that the others are tested against: plain torch in float32, written to be read."""

from itertools import pairwise

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from camshaft.config import EngineConfig
from camshaft.model_config import ModelConfig
from camshaft.workers.backends.interface import Batch, Model, Samples
from camshaft.workers.backends.reference_sampler import sample_row
from camshaft.workers.capacity import usable_cores
from camshaft.workers.checkpoint import Weight
from camshaft.workers.memory import lazy_zeros
from camshaft.workers.slots import SlotTables

Linear = tuple[Tensor, Tensor | None]


class ReferenceBackend:
    steps_in_flight = 1
    _batch: Batch

    def __init__(self, config: EngineConfig, shape: ModelConfig) -> None:
        torch.set_num_threads(config.num_threads or usable_cores())
        self._config, self._shape = config, shape
        values_per_token = shape.num_hidden_layers * 2 * shape.num_key_value_heads * shape.head_dim
        self.kv_bytes_per_token = 4 * values_per_token

    def prepare(self, model: Model, tables: SlotTables, num_blocks: int) -> None:
        self._model, self._tables = model, tables
        shape, places = self._shape, num_blocks * self._config.block_size
        cache_shape = shape.num_hidden_layers, 2, places, shape.num_key_value_heads, shape.head_dim
        self.cache = torch.from_numpy(lazy_zeros(cache_shape, np.float32))

    @torch.inference_mode()
    def run(self, batch: Batch) -> Samples:
        self._batch = batch
        logits = self.linear(self._model.forward(), self._model.head)
        samples = Samples.allocate(len(batch.output_rows), self._config.max_logprobs)
        for index, row in enumerate(batch.output_rows):
            slot, position = int(batch.slots[row]), int(batch.positions[row]) + 1
            sample_row(logits[index], self._tables, slot, position, samples, index)
        return samples

    def load_parameter(self, vector: Weight) -> Tensor:
        return torch.from_numpy(vector.astype(np.float32))

    def load_matrix(self, weight: Weight, bias: Weight | None = None) -> Linear:
        return self.load_parameter(weight), None if bias is None else self.load_parameter(bias)

    def load_gated_matrix(self, gate_then_up: Weight, bias: Weight | None = None) -> Linear:
        return self.load_matrix(gate_then_up, bias)

    def embed(self, table: Linear) -> Tensor:
        tokens = self._tables.tokens[self._batch.slots, self._batch.positions]
        return table[0][torch.from_numpy(tokens)]

    def rotary_angles(self, frequencies: Tensor) -> Tensor:
        angles = torch.from_numpy(self._batch.positions)[:, None] * frequencies
        return torch.cat([angles.cos(), angles.sin()], dim=-1)

    def rms_norm(self, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        return functional.rms_norm(x, weight.shape, weight, epsilon)

    def linear(self, x: Tensor, matrix: Linear) -> Tensor:
        return functional.linear(x, *matrix)

    def add_linear(self, residual: Tensor, x: Tensor, matrix: Linear) -> Tensor:
        return residual + self.linear(x, matrix)

    def silu_gated_linear(self, x: Tensor, matrix: Linear) -> Tensor:
        gate, up = self.linear(x, matrix).chunk(2, dim=-1)
        return functional.silu(gate) * up

    def keep_output_rows(self, x: Tensor) -> Tensor:
        return x[torch.from_numpy(self._batch.output_rows)]

    def attend(self, qkv: Tensor, angles: Tensor, layer: int) -> Tensor:
        batch, shape = self._batch, self._shape
        heads = [shape.num_attention_heads, shape.num_key_value_heads, shape.num_key_value_heads]
        queries, keys, values = qkv.view(len(qkv), -1, shape.head_dim).split_with_sizes(heads, 1)
        queries, keys = _rotate(queries, angles), _rotate(keys, angles)  # [rows, heads, head_dim]
        key_cache, value_cache = self.cache[layer]
        attended = []
        for first, end in pairwise(batch.request_starts):
            positions = torch.from_numpy(batch.positions[first:end])
            context = torch.arange(int(positions[-1]) + 1)
            blocks = torch.from_numpy(self._tables.blocks[batch.slots[first]])
            block_size = self._config.block_size
            places = blocks[context // block_size] * block_size + context % block_size
            key_cache[places[positions]] = keys[first:end]
            value_cache[places[positions]] = values[first:end]
            by_head = functional.scaled_dot_product_attention(
                queries[first:end].transpose(0, 1),
                key_cache[places].transpose(0, 1),
                value_cache[places].transpose(0, 1),
                attn_mask=context <= positions[:, None],
                enable_gqa=True,
            )
            attended.append(by_head.transpose(0, 1).flatten(1))
        return torch.cat(attended)


def _rotate(x: Tensor, angles: Tensor) -> Tensor:
    cos, sin = angles[:, None].chunk(2, dim=-1)
    low, high = x.chunk(2, dim=-1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1)
