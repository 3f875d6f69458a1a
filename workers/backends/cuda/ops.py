"""Implements the model's operations, each as launches of cuBLAS, torch or Triton kernels."""

import logging
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from triton import cdiv, next_power_of_2

from camshaft.workers.backends.cuda.kernels import attention as attention_kernels
from camshaft.workers.backends.cuda.kernels import delta_rule, rowwise
from camshaft.workers.backends.cuda.matrices import (
    DeviceMatrix,
    load_matrix,
    look_up,
    multiply,
    tile_by_expert,
)
from camshaft.workers.backends.cuda.tiles import MOST_SPLITS, Tiles, context_tokens, padded_head
from camshaft.workers.backends.interface import Activation, Attention, DeltaRule, Experts, Norm, Ops
from camshaft.workers.ranks.gpu import open_gpu
from camshaft.workers.weights.matrices import Stored, Weight

logger = logging.getLogger(__name__)

_COLUMNS = 1024  # per program of an elementwise kernel
_POOLING_COLUMNS = 128
_NO_WINDOW = 2**30


class StepInputs(NamedTuple):
    """The current step's `Batch` on the device, with what the kernels derive from it."""

    tokens: Tensor
    slots: Tensor
    positions: Tensor
    horizons: Tensor
    segments: Tensor
    kv_places: list[Tensor]  # for each cache group, where each row's KV goes: vLLM's slot mapping
    output_rows: Tensor
    query_bounds: dict[int, Tensor]  # where each attention tile begins, by queries per KV head
    queries_per_tile: int
    request_starts: Tensor
    states: list[Tensor]  # the columns of `Batch.states`


class CudaOps(Ops):
    """`CudaBackend` allocates the three tensors below, and sets `inputs` before each forward."""

    inputs: StepInputs
    block_table: Tensor
    cache: Tensor  # [blocks, block_size, for each layer of a group: keys and values]
    states: Tensor  # [states, floats]

    def __post_init__(self) -> None:
        super().__post_init__()
        self.on_gpu = self.config.device == "cuda"
        self.device = torch.device(f"cuda:{self.shard.rank}" if self.on_gpu else "cpu")
        self.dtype = self._choose_dtype()
        self.kv_unit_bytes = self.dtype.itemsize
        programs_to_fill = 4  # under the interpreter
        if self.on_gpu:
            open_gpu(self.device)
            programs_to_fill = 2 * torch.cuda.get_device_properties().multi_processor_count
            logger.warning(
                "The CUDA back end%s has never run on real hardware: only under Triton's "
                'interpreter. `make gpu-check` tests it; device="cpu" avoids it.',
                ", like NCCL across GPUs," if self.shard.ranks > 1 else "",
            )
        mixers = self.shape.attention_layers
        widest = max((mixer.head_dim for mixer in mixers), default=1) * self.dtype.itemsize
        self.tiles = Tiles(self.config.batch_invariant, programs_to_fill, widest)
        heads = (mixer.heads(self.shard) for mixer in mixers)
        self.queries_per_kv_head = {len(queries) // len(kv_heads) for queries, kv_heads in heads}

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
        target = torch.empty_like(x)
        padded_width = next_power_of_2(x.shape[1])
        warps = min(max(padded_width // 512, 1), 16)
        rowwise.normalize[(len(x),)](x, target, *norm, x.shape[1], padded_width, num_warps=warps)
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
        grid = len(x), cdiv(x.shape[1], _COLUMNS)
        rowwise.multiply_by_sigmoid[grid](x, gates, x.shape[1], gates.shape[1], _COLUMNS)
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
        starts = self.inputs.request_starts
        width = x.shape[1]
        target = x.new_empty(len(starts) - 1, width)
        grid = len(target), cdiv(width, _POOLING_COLUMNS)
        rowwise.pool[grid](x, target, starts, mode, width, _POOLING_COLUMNS)
        return target

    def mix_experts(self, x: Tensor, router_logits: Tensor, experts: Experts) -> Tensor:
        target = torch.empty_like(x)
        if not len(x):
            return target
        logits = router_logits.float()
        chosen = logits.argsort(dim=-1, descending=True, stable=True)[:, : experts.chosen]
        if experts.normalizes:
            weights = logits.gather(1, chosen).softmax(-1)
        else:
            weights = logits.softmax(-1).gather(1, chosen)

        tile_rows = self.tiles.rows(chosen.numel(), experts.count)
        tiles = tile_by_expert(chosen.flatten(), experts.count, tile_rows)
        inner = multiply(x, experts.gate_and_up, tile_rows, tiles)
        inner = self._activate(inner, experts.activation, gated=1)
        results = multiply(inner, experts.down, tile_rows, tiles)
        rowwise.add_choices[len(x), cdiv(x.shape[1], _COLUMNS)](
            results, weights * experts.scales[chosen], target, experts.chosen, x.shape[1], _COLUMNS
        )
        return target

    def delta_rule(self, projected: Tensor, rule: DeltaRule) -> Tensor:
        inputs = self.inputs
        target = projected.new_empty(len(projected), rule.value_heads * rule.value_dim)
        delta_rule.run_heads[len(inputs.request_starts) - 1, rule.value_heads](
            projected,
            target,
            self.states.view(-1)[self.layout.state_offsets[rule.layer] :],
            inputs.request_starts,
            inputs.positions,
            *inputs.states,
            rule.key_head_of,
            rule.convolution,
            rule.decay_rates,
            rule.decay_biases,
            rule.norm.weight,
            rule.norm.epsilon,
            KEY_HEADS=rule.key_heads,
            HEADS=rule.value_heads,
            KEY_DIM=rule.key_dim,
            VALUE_DIM=rule.value_dim,
            TAPS=rule.taps,
            MAX_DRAFTS=self.max_drafts,
            STATE_SIZE=self.states.shape[1],
            HEAD_STATE_SIZE=self.head_state_size(rule.key_dim, rule.value_dim, rule.taps),
            PADDED_KEY_DIM=next_power_of_2(rule.key_dim),
            PADDED_VALUE_DIM=next_power_of_2(rule.value_dim),
            PADDED_INPUT=next_power_of_2(2 * rule.key_dim + rule.value_dim + 2),
            num_warps=8,
        )
        return target

    def attend(self, qkv: Tensor, angles: Tensor | None, attention: Attention) -> Tensor:
        group, offset = self.layout.kv[attention.layer]
        cache = self.cache.view(-1)[offset:]
        stored_heads = attention.kv_heads if attention.stores_kv else 0
        query_norm = attention.query_norm
        key_norm = attention.key_norm or query_norm  # the kernel takes both or neither
        rowwise.rotate_and_store[len(qkv), attention.heads + stored_heads](
            qkv,
            angles,
            query_norm and query_norm.weight,
            key_norm and key_norm.weight,
            self.shape.rms_norm_eps,
            self.inputs.kv_places[group],
            cache,
            HEADS=attention.heads,
            KV_HEADS=stored_heads,
            DIM=attention.head_dim,
            PAIRS=0 if angles is None else angles.shape[1] // 2,
            NORMALIZES_VALUES=attention.normalizes_values,
            TOKEN_SIZE=self.layout.token_size,
            PADDED_DIM=next_power_of_2(attention.head_dim),
            num_warps=1,
        )
        return self._attend_to_cache(qkv, cache, group, attention)

    def _attend_to_cache(
        self, qkv: Tensor, cache: Tensor, group: int, attention: Attention
    ) -> Tensor:
        rows = len(qkv)
        heads = attention.heads
        dim = attention.head_dim
        bounds = self.inputs.query_bounds[heads // attention.kv_heads]
        tiles = len(bounds) - 1
        splits = self.tiles.splits(tiles * attention.kv_heads)
        parts = target = qkv.new_empty(rows, heads * dim)
        log_totals = None
        if splits > 1:
            parts = qkv.new_empty(rows, heads, splits, dim, dtype=torch.float32)
            log_totals = parts.new_empty(rows, heads, splits)
        attention_kernels.attend[tiles, attention.kv_heads, splits](
            qkv,
            cache,
            self.block_table,
            self.block_table.shape[1],
            group,
            self.inputs.slots,
            self.inputs.horizons,
            bounds,
            parts,
            log_totals,
            attention.scale,
            attention.window or _NO_WINDOW,
            splits,
            HEADS=heads,
            KV_HEADS=attention.kv_heads,
            DIM=dim,
            QKV_WIDTH=qkv.shape[1],
            BLOCK_SIZE=self.config.block_size,
            CACHE_GROUPS=self.cache_groups.count,
            TOKEN_SIZE=self.layout.token_size,
            PADDED_DIM=padded_head(dim),
            QUERIES=self.inputs.queries_per_tile,
            TOKENS=context_tokens(dim, qkv.element_size()),
            num_stages=2,
        )
        if splits > 1:
            attention_kernels.merge_splits[(rows * heads,)](
                parts, log_totals, target, splits, dim, padded_head(dim), MOST_SPLITS
            )
        return target

    def _activate(self, x: Tensor, activation: Activation, gated: int) -> Tensor:
        width = x.shape[1] // (1 + gated)
        target = x.new_empty(len(x), width)
        grid = len(x), cdiv(width, _COLUMNS)
        slope, cubic, is_exact_gelu = activation
        rowwise.activate[grid](
            x, target, float(slope), float(cubic), width, gated, is_exact_gelu, _COLUMNS
        )
        return target

    def _for_cublas(self, matrix: DeviceMatrix) -> Tensor | None:
        """Return the weights if cuBLAS may multiply them.

        cuBLAS is the fastest, but it chooses the order of its sums by the number of rows.
        """
        return None if self.config.batch_invariant else matrix.floats


def _aligned(values: int) -> int:
    """Round up to keep pointers 16-byte aligned. Triton compiles slower code for any others."""
    return values + -values % 8
