"""The operations that the model calls."""

from typing import NamedTuple

import ml_dtypes
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from triton import cdiv, next_power_of_2

from camshaft.config import EngineConfig
from camshaft.protocol.model_config import ModelConfig
from camshaft.workers.backends.cuda.kernels import attention as attention_kernels
from camshaft.workers.backends.cuda.kernels import rowwise
from camshaft.workers.backends.interface import Activation, Attention, Norm, Ops
from camshaft.workers.ranks.group import Group
from camshaft.workers.weights.matrices import Stored, Weight, stack

Linear = tuple[Tensor, Tensor | None]

_MOST_SPLITS = 32
_ACTIVATION_BLOCK = 1024
_NO_WINDOW = 2**30


class StepInputs(NamedTuple):
    tokens: Tensor
    slots: Tensor
    positions: Tensor
    places: Tensor  # in the cache, for each row's KV
    output_rows: Tensor
    query_bounds: Tensor
    queries_in_tile: int


class CudaOps(Ops):
    inputs: StepInputs
    block_table: Tensor
    cache: Tensor  # [layers, keys and values, blocks, block_size, KV heads, head_dim]

    def __init__(self, config: EngineConfig, shape: ModelConfig, group: Group) -> None:
        super().__init__(config, shape, group)
        self.on_gpu = config.device == "cuda"
        self.device = torch.device("cuda", group.rank) if self.on_gpu else torch.device("cpu")
        self.dtype = self._choose_dtype()
        self._programs_to_fill = 4
        if self.on_gpu:
            torch.cuda.set_device(self.device)
            self._programs_to_fill = 2 * torch.cuda.get_device_properties().multi_processor_count

    def _choose_dtype(self) -> torch.dtype:
        if self.config.dtype != "auto":
            return getattr(torch, self.config.dtype)  # type: ignore[no-any-return]
        if not self.on_gpu:
            return torch.float32  # the interpreter gets bfloat16 products wrong
        has_bfloat16 = torch.cuda.get_device_capability(self.device) >= (8, 0)
        return torch.bfloat16 if has_bfloat16 and self.shape.dtype != "float16" else torch.float16

    def load_parameter(self, vector: Weight) -> Tensor:
        return torch.from_numpy(vector.astype(np.float32)).to(self.device)

    def load_matrix(self, parts: list[Stored], bias: Weight | None = None) -> Linear:
        return self._load(stack(parts)), None if bias is None else self._load(bias)

    def embed(self, table: Linear, scale: float) -> Tensor:
        if self.group.size == 1:
            rows = functional.embedding(self.inputs.tokens, table[0])
        else:
            tokens = self.inputs.tokens - self.shard.vocabulary.start
            clamped = tokens.clamp(0, len(table[0]) - 1)
            rows = functional.embedding(clamped, table[0]) * (clamped == tokens)[:, None]
        return rows if scale == 1 else rows * scale

    def embed_positions(self, table: Linear) -> Tensor:
        return functional.embedding(self.inputs.positions, table[0])

    def rotary_angles(self, frequencies: Tensor) -> Tensor:
        angles = self.inputs.positions[:, None] * frequencies
        return torch.cat([angles.cos(), angles.sin()], dim=-1)

    def normalize(self, x: Tensor, norm: Norm) -> Tensor:
        target, block = torch.empty_like(x), next_power_of_2(x.shape[1])
        warps = min(max(block // 512, 1), 16)
        rowwise.normalize[(len(x),)](x, target, *norm, x.shape[1], block, num_warps=warps)
        return target

    def linear(self, x: Tensor, matrix: Linear) -> Tensor:
        return functional.linear(x, *matrix)

    def add(self, residual: Tensor, x: Tensor) -> Tensor:
        return residual.add_(x)

    def add_linear(self, residual: Tensor, x: Tensor, matrix: Linear) -> Tensor:
        weight, bias = matrix
        return (residual if bias is None else residual.add_(bias)).addmm_(x, weight.T)

    def activated_linear(self, x: Tensor, matrix: Linear, activation: Activation) -> Tensor:
        return self._activate(self.linear(x, matrix), activation, gated=0)

    def gated_linear(self, x: Tensor, matrix: Linear, activation: Activation) -> Tensor:
        return self._activate(self.linear(x, matrix), activation, gated=1)

    def keep_output_rows(self, x: Tensor) -> Tensor:
        return x.index_select(0, self.inputs.output_rows)

    def attend(self, qkv: Tensor, angles: Tensor | None, attention: Attention) -> Tensor:
        dim, (keys, values) = self.shape.head_dim, self.cache[attention.layer]
        norms = None, None, 0.0
        if attention.query_norm and attention.key_norm:
            query_norm, key_norm = attention.query_norm, attention.key_norm
            norms = query_norm.weight, key_norm.weight, key_norm.epsilon
        rowwise.rotate_and_store[(len(qkv), self.heads + self.kv_heads)](
            *(qkv, angles, *norms, self.inputs.places, keys, values),
            *(self.heads, self.kv_heads, dim, next_power_of_2(dim // 2)),
            num_warps=1,
        )
        return self._read_cache(qkv, keys, values, attention)

    def _read_cache(self, qkv: Tensor, keys: Tensor, values: Tensor, how: Attention) -> Tensor:
        inputs, rows, dim = self.inputs, len(qkv), self.shape.head_dim
        tiles, padded_dim = len(inputs.query_bounds) - 1, max(next_power_of_2(dim), 16)
        # The splits don't depend on the contexts' lengths, so a captured graph suits any context.
        splits = min(cdiv(self._programs_to_fill, tiles * self.kv_heads), _MOST_SPLITS)
        parts = target = qkv.new_empty(rows, self.heads * dim)
        log_totals = None
        if splits > 1:
            parts = qkv.new_empty(rows, self.heads, splits, dim, dtype=torch.float32)
            log_totals = parts.new_empty(rows, self.heads, splits)
        tokens = 64 if padded_dim * qkv.element_size() <= 256 else 32  # to fit shared memory
        attention_kernels.attend[(tiles, self.kv_heads, splits)](
            *(qkv, keys, values, self.block_table, self.block_table.shape[1]),
            *(inputs.slots, inputs.positions, inputs.query_bounds, parts, log_totals),
            *(how.scale, how.window or _NO_WINDOW, splits),
            *(self.heads, self.kv_heads, dim, self.config.block_size, padded_dim),
            *(inputs.queries_in_tile, tokens),
            num_stages=2,
        )
        if splits > 1:
            attention_kernels.merge_splits[(rows * self.heads,)](
                parts, log_totals, target, splits, dim, padded_dim, _MOST_SPLITS
            )
        return target

    def _activate(self, x: Tensor, activation: Activation, gated: int) -> Tensor:
        target = x.new_empty(len(x), width := x.shape[1] // (1 + gated))
        grid = len(x), cdiv(width, _ACTIVATION_BLOCK)
        rowwise.activate[grid](x, target, *map(float, activation), width, gated, _ACTIVATION_BLOCK)
        return target

    def _load(self, weight: Weight) -> Tensor:
        weight = np.ascontiguousarray(weight)
        if weight.dtype == ml_dtypes.bfloat16:  # torch doesn't know numpy's
            tensor = torch.from_numpy(weight.view(np.int16)).view(torch.bfloat16)
        else:
            tensor = torch.from_numpy(weight)
        return tensor.to(self.device).to(self.dtype)
