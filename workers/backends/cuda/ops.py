"""The operations that the model calls."""

from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from triton import cdiv, next_power_of_2

from camshaft.config import EngineConfig
from camshaft.protocol.cache_groups import CacheGroups
from camshaft.protocol.model_config import ModelConfig
from camshaft.workers.backends.cuda.experts import mix_experts
from camshaft.workers.backends.cuda.kernels import attention as attention_kernels
from camshaft.workers.backends.cuda.kernels import delta_rule, rowwise
from camshaft.workers.backends.cuda.matrices import DeviceMatrix, load_matrix, look_up, multiply
from camshaft.workers.backends.cuda.tiles import MOST_SPLITS, Tiles, context_tokens, padded_head
from camshaft.workers.backends.interface import Activation, Attention, DeltaRule, Experts, Norm, Ops
from camshaft.workers.ranks.communicator import Communicator
from camshaft.workers.ranks.gpu import open_gpu
from camshaft.workers.weights.matrices import Stored, Weight

_ACTIVATION_BLOCK, _POOLING_BLOCK = 1024, 128
_NO_WINDOW = 2**30


class StepInputs(NamedTuple):
    tokens: Tensor
    slots: Tensor
    positions: Tensor
    horizons: Tensor
    segments: Tensor
    places: list[Tensor]  # for each cache group, where each row's KV goes
    output_rows: Tensor
    query_bounds: dict[int, Tensor]  # by the number of queries to a KV head
    queries_in_tile: int
    request_starts: Tensor
    states: list[Tensor]  # the columns of `Batch.states`


class CudaOps(Ops):
    inputs: StepInputs
    block_table: Tensor
    cache: Tensor  # [blocks, block_size, for each layer of a group: keys and values]
    states: Tensor  # [states, floats]

    def __init__(
        self,
        config: EngineConfig,
        shape: ModelConfig,
        communicator: Communicator,
        cache_groups: CacheGroups,
    ) -> None:
        super().__init__(config, shape, communicator, cache_groups)
        self.on_gpu = config.device == "cuda"
        self.device = (
            torch.device("cuda", communicator.rank) if self.on_gpu else torch.device("cpu")
        )
        self.dtype = self._choose_dtype()
        programs_to_fill = 4
        if self.on_gpu:
            open_gpu(self.device)
            programs_to_fill = 2 * torch.cuda.get_device_properties().multi_processor_count
        mixers = shape.attention_layers
        widest = max((mixer.head_dim for mixer in mixers), default=1) * self.dtype.itemsize
        self.tiles = Tiles(config.batch_invariant, programs_to_fill, widest)
        heads = (mixer.heads(self.shard) for mixer in mixers)
        self.query_groups = {len(queries) // len(kv_heads) for queries, kv_heads in heads}

    def _choose_dtype(self) -> torch.dtype:
        if self.config.dtype != "auto":
            return getattr(torch, self.config.dtype)  # type: ignore[no-any-return]
        if not self.on_gpu:
            return torch.float32  # the interpreter gets bfloat16 products wrong
        keeps_float16 = self.shape.dtype == "float16" and not self.shape.overflows_float16
        return torch.float16 if keeps_float16 else torch.bfloat16

    def load_parameter(self, vector: Weight) -> Tensor:
        return torch.from_numpy(vector.astype(np.float32)).to(self.device)

    def load_matrix(self, parts: list[Stored], bias: Weight | None = None) -> DeviceMatrix:
        return load_matrix(parts, bias, 1, self.dtype, self.device)

    def load_experts(self, parts: list[Stored], count: int) -> DeviceMatrix:
        return load_matrix(parts, None, count, self.dtype, self.device)

    def kv_size(self, kv_heads: int, head_dim: int) -> int:
        return _aligned(super().kv_size(kv_heads, head_dim))

    def head_state_size(self, key_dim: int, value_dim: int, taps: int) -> int:
        return _aligned(super().head_state_size(key_dim, value_dim, taps))

    def embed(self, table: DeviceMatrix, scale: float) -> Tensor:
        if self.communicator.size == 1:
            rows = look_up(self.inputs.tokens, table, self.dtype)
        else:
            tokens = self.inputs.tokens - self.vocabulary.start
            clamped = tokens.clamp(0, len(self.vocabulary) - 1)
            rows = look_up(clamped, table, self.dtype) * (clamped == tokens)[:, None]
        return rows if scale == 1 else rows * scale

    def embed_positions(self, table: DeviceMatrix) -> Tensor:
        return look_up(self.inputs.positions, table, self.dtype)

    def embed_segments(self, table: DeviceMatrix) -> Tensor:
        return look_up(self.inputs.segments, table, self.dtype)

    def rotary_angles(self, frequencies: Tensor, scale: float) -> Tensor:
        angles = self.inputs.positions[:, None] * frequencies
        return torch.cat([angles.cos(), angles.sin()], dim=-1) * scale

    def normalize(self, x: Tensor, norm: Norm) -> Tensor:
        target, block = torch.empty_like(x), next_power_of_2(x.shape[1])
        warps = min(max(block // 512, 1), 16)
        rowwise.normalize[(len(x),)](x, target, *norm, x.shape[1], block, num_warps=warps)
        return target

    def linear(self, x: Tensor, matrix: DeviceMatrix) -> Tensor:
        if (weight := self._for_cublas(matrix)) is None:
            return multiply(x, matrix, self.tiles.rows(len(x)))
        return functional.linear(x, weight, matrix.bias)

    def add(self, residual: Tensor, x: Tensor, scale: float = 1.0) -> Tensor:
        return residual.add_(x if scale == 1 else x * scale)

    def add_linear(self, residual: Tensor, x: Tensor, matrix: DeviceMatrix, scale: float) -> Tensor:
        if (weight := self._for_cublas(matrix)) is None:
            return self.add(residual, self.linear(x, matrix), scale)
        if matrix.bias is not None:
            residual.add_(matrix.bias, alpha=scale)
        return residual.addmm_(x, weight.T, alpha=scale)

    def scale(self, x: Tensor, factor: float) -> Tensor:
        return x.mul_(factor)

    def multiply(self, x: Tensor, factors: Tensor) -> Tensor:
        return x.mul_(factors)

    def multiply_by_sigmoid(self, x: Tensor, gates: Tensor) -> Tensor:
        grid = len(x), cdiv(x.shape[1], _ACTIVATION_BLOCK)
        rowwise.multiply_by_sigmoid[grid](x, gates, x.shape[1], gates.shape[1], _ACTIVATION_BLOCK)
        return x

    def columns(self, x: Tensor, first: int, count: int) -> Tensor:
        return x[:, first : first + count].clone(memory_format=torch.contiguous_format)

    def activated_linear(self, x: Tensor, matrix: DeviceMatrix, activation: Activation) -> Tensor:
        return self._activate(self.linear(x, matrix), activation, gated=0)

    def tanh_linear(self, x: Tensor, matrix: DeviceMatrix) -> Tensor:
        return self.linear(x, matrix).tanh_()

    def gated_linear(self, x: Tensor, matrix: DeviceMatrix, activation: Activation) -> Tensor:
        return self._activate(self.linear(x, matrix), activation, gated=1)

    def keep_output_rows(self, x: Tensor) -> Tensor:
        return x.index_select(0, self.inputs.output_rows)

    def pool(self, x: Tensor, mode: str) -> Tensor:
        starts, width = self.inputs.request_starts, x.shape[1]
        target = x.new_empty(len(starts) - 1, width)
        grid = len(target), cdiv(width, _POOLING_BLOCK)
        rowwise.pool[grid](x, target, starts, mode, width, _POOLING_BLOCK)
        return target

    def mix_experts(self, x: Tensor, router_logits: Tensor, experts: Experts) -> Tensor:
        activate = partial(self._activate, activation=experts.activation, gated=1)
        tile_rows = self.tiles.rows(len(x) * experts.chosen, experts.count)
        return mix_experts(x, router_logits, experts, activate, tile_rows)

    def delta_rule(self, projected: Tensor, rule: DeltaRule) -> Tensor:
        inputs, dims = self.inputs, (rule.key_dim, rule.value_dim)
        target = projected.new_empty(len(projected), rule.value_heads * rule.value_dim)
        states = self.states.view(-1)[self.layout.state_offsets[rule.layer] :]
        delta_rule.run_heads[(len(inputs.request_starts) - 1, rule.value_heads)](
            *(projected, target, states, inputs.request_starts, inputs.positions, *inputs.states),
            *(rule.key_head_of, rule.convolution, rule.decay_rates, rule.decay_biases),
            *(rule.norm.weight, rule.norm.epsilon, rule.key_heads, rule.value_heads, *dims),
            *(
                rule.taps,
                self.max_drafts,
                self.states.shape[1],
                self.head_state_size(*dims, rule.taps),
            ),
            *map(next_power_of_2, (*dims, 2 * rule.key_dim + rule.value_dim + 2)),
            num_warps=8,
        )
        return target

    def attend(self, qkv: Tensor, angles: Tensor | None, attention: Attention) -> Tensor:
        how, (group, offset) = attention, self.layout.kv[attention.layer]
        cache, kv_heads = self.cache.view(-1)[offset:], how.kv_heads if how.stores_kv else 0
        norms = [norm and norm.weight for norm in (how.query_norm, how.key_norm or how.query_norm)]
        rowwise.rotate_and_store[(len(qkv), how.heads + kv_heads)](
            *(qkv, angles, *norms, self.shape.rms_norm_eps, self.inputs.places[group], cache),
            *(how.heads, kv_heads, how.head_dim, 0 if angles is None else angles.shape[1] // 2),
            *(how.normalizes_values, self.layout.token_size, next_power_of_2(how.head_dim)),
            num_warps=1,
        )
        return self._read_cache(qkv, cache, group, attention)

    def _read_cache(self, qkv: Tensor, cache: Tensor, group: int, how: Attention) -> Tensor:
        inputs, rows, dim = self.inputs, len(qkv), how.head_dim
        bounds = inputs.query_bounds[how.heads // how.kv_heads]
        tiles, padded_dim = len(bounds) - 1, padded_head(dim)
        splits = self.tiles.splits(tiles * how.kv_heads)
        parts = target = qkv.new_empty(rows, how.heads * dim)
        log_totals = None
        if splits > 1:
            parts = qkv.new_empty(rows, how.heads, splits, dim, dtype=torch.float32)
            log_totals = parts.new_empty(rows, how.heads, splits)
        attention_kernels.attend[(tiles, how.kv_heads, splits)](
            *(qkv, cache, self.block_table, self.block_table.shape[1], group),
            *(inputs.slots, inputs.horizons, bounds, parts, log_totals),
            *(how.scale, how.window or _NO_WINDOW, splits),
            *(how.heads, how.kv_heads, dim, qkv.shape[1], self.config.block_size),
            *(self.cache_groups.count, self.layout.token_size, padded_dim),
            *(inputs.queries_in_tile, context_tokens(dim, qkv.element_size())),
            num_stages=2,
        )
        if splits > 1:
            attention_kernels.merge_splits[(rows * how.heads,)](
                parts, log_totals, target, splits, dim, padded_dim, MOST_SPLITS
            )
        return target

    def _activate(self, x: Tensor, activation: Activation, gated: int) -> Tensor:
        target = x.new_empty(len(x), width := x.shape[1] // (1 + gated))
        grid = len(x), cdiv(width, _ACTIVATION_BLOCK)
        slope, cubic, is_exact_gelu = activation
        rowwise.activate[grid](
            x, target, float(slope), float(cubic), width, gated, is_exact_gelu, _ACTIVATION_BLOCK
        )
        return target

    def _for_cublas(self, matrix: DeviceMatrix) -> Tensor | None:
        """cuBLAS is the fastest, but it chooses the order of its sums by the number of rows."""
        return None if self.config.batch_invariant else matrix.floats


def _aligned(values: int) -> int:
    """Triton compiles again, and slower code, for a pointer that isn't a multiple of 16 bytes."""
    return values + -values % 8
