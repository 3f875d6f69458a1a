"""Implements the model's operations, each as launches of cuBLAS, torch or Triton kernels."""

import logging
from collections.abc import Callable
from functools import cached_property, partial, wraps
from typing import Any, TypeVar, cast

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from triton import cdiv, next_power_of_2

from camshaft.workers.backends.cuda import adapters, matrices
from camshaft.workers.backends.cuda.attention_plan import MOST_SPLITS, AttentionPlanner
from camshaft.workers.backends.cuda.kernels import attention as attention_kernels
from camshaft.workers.backends.cuda.kernels import delta_rule, routing, rowwise, short_convolution
from camshaft.workers.backends.cuda.matrices import DeviceMatrix, Routing, load_matrix, multiply
from camshaft.workers.backends.cuda.plain import PlainOps
from camshaft.workers.backends.cuda.tiles import (
    FEW_ROWS,
    Tiles,
    context_tokens,
    most_queries,
    padded_head,
)
from camshaft.workers.backends.cuda.transfers import Tensors
from camshaft.workers.backends.interface import (
    UNLIMITED,
    Activation,
    Attention,
    Convolution,
    DeltaRule,
    Experts,
    Norm,
    Ops,
)
from camshaft.workers.ranks.gpu import open_gpu
from camshaft.workers.weights.matrices import Stored, Weight

logger = logging.getLogger(__name__)

Operation = Callable[..., Tensor]
Method = TypeVar("Method", bound=Operation)

KERNELS: list[str] = []  # the names of the operations that have Triton kernels
_COLUMNS = 1024  # per program of an elementwise kernel
_POOLING_COLUMNS = 128
_MERGED_COLUMNS = 64
_RECURRENT_CELLS = 1024  # of a head's matrix, in one warp
_RECURRENT_VECTORS = 8


def kernel(plain: Operation) -> Callable[[Method], Method]:
    """Mark a method that launches Triton kernels. `plain` does the same without them."""
    KERNELS.append(plain.__name__)

    def decorate(method: Method) -> Method:
        @wraps(method)
        def run(ops: "CudaOps", *arguments: Any) -> Tensor:
            if plain.__name__ in ops.failures:
                return ops.plain.run(plain, *arguments)
            if ops.compare:
                return ops.compare(partial(method, ops), plain, arguments)
            return method(ops, *arguments)

        return cast(Method, run)

    return decorate


class CudaOps(Ops):
    """`CudaBackend` allocates the three tensors below, and sets `inputs` before each forward."""

    inputs: Tensors  # as `step_inputs.lay_out` names them
    block_table: Tensor
    cache: Tensor  # [blocks, block_size, for each layer of a group: keys and values]
    states: Tensor  # [states, floats]
    # The self-check sets this, and is then called in place of each kernel.
    compare: Callable[[Operation, Operation, tuple[Any, ...]], Tensor] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.on_gpu = self.config.device == "cuda"
        self.device = torch.device(f"cuda:{self.shard.rank}" if self.on_gpu else "cpu")
        self.dtype = self._choose_dtype()
        self.kv_unit_bytes = self.dtype.itemsize
        self.failures: dict[str, str] = {}  # what has failed the self-check, and how
        self.plain = PlainOps(self.config, self.shape, self.communicator, self.cache_groups)
        self.plain.device = self.device
        self.plain.layout = self.layout
        self.expert_counts = torch.empty(0)
        programs_to_fill = 4  # under the interpreter
        if self.on_gpu:
            open_gpu(self.device)
            programs_to_fill = 4 * torch.cuda.get_device_properties().multi_processor_count
            logger.warning(
                "The CUDA back end%s has never run on its authors' hardware, so it checks itself "
                'at first use. `camshaft check` tests it further; device="cpu" avoids it.',
                ", like NCCL across GPUs," if self.shard.ranks > 1 else "",
            )
        self.tiles = Tiles(self.config.batch_invariant, programs_to_fill)

    @cached_property
    def planners(self) -> list[AttentionPlanner]:
        """One planner for each shape of attention that the model has."""
        planners = []
        for mixer in self.shape.attention_layers:
            heads, kv_heads = map(len, mixer.heads(self.shard))
            planners.append(self._planner(heads, kv_heads, mixer.head_dim, mixer.sliding_window))
        return list(dict.fromkeys(planners))

    def _planner(self, heads: int, kv_heads: int, dim: int, window: int | None) -> AttentionPlanner:
        queries = most_queries(dim, self.dtype.itemsize)
        return AttentionPlanner(
            self.tiles, heads // kv_heads, kv_heads, window or UNLIMITED, queries
        )

    def _choose_dtype(self) -> torch.dtype:
        if self.config.dtype != "auto":
            return getattr(torch, self.config.dtype)  # type: ignore[no-any-return]
        keeps_float16 = self.shape.dtype == "float16" and not self.shape.overflows_float16
        return torch.float16 if keeps_float16 else torch.bfloat16

    def load_parameter(self, vector: Weight) -> Tensor:
        return torch.from_numpy(vector.astype(np.float32)).to(self.device)

    def load_matrix(self, parts: list[Stored], bias: Weight | None = None) -> DeviceMatrix:
        return load_matrix(parts, bias, 1, self.dtype, self.device)

    def load_experts(
        self, parts: list[Stored], count: int, bias: Weight | None = None
    ) -> DeviceMatrix:
        if count > len(self.expert_counts):
            size = next_power_of_2(count)
            self.expert_counts = torch.zeros(size, dtype=torch.int32, device=self.device)
        by_expert = None if bias is None else np.hstack(list(bias))
        return load_matrix(parts, by_expert, count, self.dtype, self.device)

    def kv_size(self, kv_heads: int, head_dim: int) -> int:
        return _aligned(super().kv_size(kv_heads, head_dim))

    def head_state_size(self, key_dim: int, value_dim: int, taps: int) -> int:
        return _aligned(super().head_state_size(key_dim, value_dim, taps))

    def embed(self, table: DeviceMatrix, scale: float) -> Tensor:
        if self.communicator.size == 1:
            rows = self._look_up(self.inputs["tokens"], table)
        else:
            tokens = self.inputs["tokens"] - self.vocabulary.start
            clamped = tokens.clamp(0, len(self.vocabulary) - 1)
            rows = self._look_up(clamped, table) * (clamped == tokens)[:, None]
        return rows if scale == 1 else rows * scale

    def embed_positions(self, table: DeviceMatrix) -> Tensor:
        return self._look_up(self.inputs["positions"], table)

    def embed_segments(self, table: DeviceMatrix) -> Tensor:
        return self._look_up(self.inputs["segments"], table)

    def _look_up(self, indexes: Tensor, table: DeviceMatrix) -> Tensor:
        if (floats := table.floats) is None:
            return self._look_up_packed(indexes, table)
        return functional.embedding(indexes, floats)

    @kernel(PlainOps.look_up)
    def _look_up_packed(self, indexes: Tensor, table: DeviceMatrix) -> Tensor:
        return matrices.look_up(indexes, table, self.dtype)

    def rotary_angles(self, frequencies: Tensor, scale: float, axes: Tensor | None) -> Tensor:
        positions = self.inputs["positions"][:, None]
        if axes is not None:
            positions = self.inputs["coordinates"].view(-1, 3).index_select(1, axes.long())
        angles = positions * frequencies
        return torch.cat([angles.cos(), angles.sin()], dim=-1) * scale

    def given(self, first: int, width: int) -> Tensor:
        return self.plain.given(first, width).to(self.dtype).contiguous()

    def overlay(self, x: Tensor, first: int, adds: bool) -> Tensor:
        """A step with given rows is eager, so a graph has no such kernel."""
        return self.plain.overlay(x, first, adds) if "given_rows" in self.inputs else x

    def clamp(self, x: Tensor, lows: Tensor, highs: Tensor) -> Tensor:
        return self.plain.clamp(x, lows, highs)

    def gate(self, gate_and_up: Tensor, activation: Activation) -> Tensor:
        return self._activate(gate_and_up, activation, True)

    @kernel(PlainOps.normalize)
    def normalize(self, x: Tensor, norm: Norm) -> Tensor:
        target = torch.empty_like(x)
        padded_width = next_power_of_2(x.shape[1])
        warps = min(max(padded_width // 512, 1), 16)
        rowwise.normalize[(len(x),)](x, target, *norm, x.shape[1], padded_width, num_warps=warps)
        return target

    def linear(self, x: Tensor, matrix: DeviceMatrix) -> Tensor:
        if (weight := self._for_cublas(matrix)) is None:
            product = self._multiply_by_tiles(x, matrix)
        else:
            product = functional.linear(x, weight, matrix.bias)
        index = self.adaptable_indexes.get(id(matrix))
        if index is None or "adapters" not in self.inputs:
            return product
        return self._add_low_rank(product, x, index)

    @kernel(PlainOps.add_low_rank)
    def _add_low_rank(self, product: Tensor, x: Tensor, index: int) -> Tensor:
        return adapters.add_low_rank(product, x, self.inputs["adapters"], index)

    @kernel(PlainOps.linear)
    def _multiply_by_tiles(self, x: Tensor, matrix: DeviceMatrix) -> Tensor:
        return multiply(x, matrix, self.tiles)

    def add(self, residual: Tensor, x: Tensor, scale: float = 1.0) -> Tensor:
        return residual.add_(x if scale == 1 else x * scale)

    def add_linear(self, residual: Tensor, x: Tensor, matrix: DeviceMatrix, scale: float) -> Tensor:
        if (weight := self._for_cublas(matrix)) is None or "adapters" in self.inputs:
            return self.add(residual, self.linear(x, matrix), scale)
        if matrix.bias is not None:
            residual.add_(matrix.bias, alpha=scale)
        return residual.addmm_(x, weight.T, alpha=scale)

    def scale(self, x: Tensor, factor: float) -> Tensor:
        return x.mul_(factor)

    def multiply(self, x: Tensor, factors: Tensor) -> Tensor:
        return x.mul_(factors)

    @kernel(PlainOps.multiply_by_sigmoid)
    def multiply_by_sigmoid(self, x: Tensor, gates: Tensor) -> Tensor:
        grid = len(x), cdiv(x.shape[1], _COLUMNS)
        rowwise.multiply_by_sigmoid[grid](x, gates, x.shape[1], gates.shape[1], _COLUMNS)
        return x

    def columns(self, x: Tensor, first: int, count: int) -> Tensor:
        return x[:, first : first + count].clone(memory_format=torch.contiguous_format)

    def activated_linear(self, x: Tensor, matrix: DeviceMatrix, activation: Activation) -> Tensor:
        return self._activate(self.linear(x, matrix), activation, False)

    def tanh_linear(self, x: Tensor, matrix: DeviceMatrix) -> Tensor:
        return self.linear(x, matrix).tanh_()

    def gated_linear(self, x: Tensor, matrix: DeviceMatrix, activation: Activation) -> Tensor:
        return self._activate(self.linear(x, matrix), activation, True)

    def keep_output_rows(self, x: Tensor) -> Tensor:
        if "adapters" in self.inputs:  # all matrices from here on have only these rows
            self.inputs["adapters"] = self.inputs["output_adapters"]
        return x.index_select(0, self.inputs["output_rows"])

    @kernel(PlainOps.pool)
    def pool(self, x: Tensor, mode: str) -> Tensor:
        starts = self.inputs["request_starts"]
        width = x.shape[1]
        target = x.new_empty(len(starts) - 1, width)
        grid = len(target), cdiv(width, _POOLING_COLUMNS)
        rowwise.pool[grid](x, target, starts, mode, width, _POOLING_COLUMNS)
        return target

    def mix_experts(self, x: Tensor, router_logits: Tensor, experts: Experts) -> Tensor:
        return self.add_experts(torch.zeros_like(x), x, router_logits, experts, 1.0)

    @kernel(PlainOps.add_experts)
    def add_experts(
        self, residual: Tensor, x: Tensor, router_logits: Tensor, experts: Experts, scale: float
    ) -> Tensor:
        rows = len(x)
        if not rows:
            return residual
        counts = self.expert_counts
        lists = counts.new_empty(experts.count, rows)
        weights = x.new_empty(rows, experts.chosen, dtype=torch.float32)
        routing.route[(rows,)](
            router_logits,
            experts.scales,
            self.inputs["real_rows"],
            weights,
            counts,
            lists,
            rows,
            EXPERTS=experts.count,
            CHOSEN=experts.chosen,
            NORMALIZES=experts.normalizes,
            PADDED_EXPERTS=len(counts),
            num_warps=1,
        )
        routed = Routing(counts, lists, rows * experts.chosen)
        if len(experts.gate_and_up.parts) == 1:
            inner = multiply(x, experts.gate_and_up, self.tiles, routed, experts.activation)
        else:  # the gates and the ups are of different types
            inner = multiply(x, experts.gate_and_up, self.tiles, routed)
            inner = _activate(inner, experts.activation, is_gated=True)
        routing.add_choices[rows, cdiv(x.shape[1], _COLUMNS)](
            multiply(inner, experts.down, self.tiles, routed),
            weights,
            residual,
            float(scale),
            counts,
            CHOSEN=experts.chosen,
            WIDTH=x.shape[1],
            PADDED_EXPERTS=len(counts),
            COLUMNS=_COLUMNS,
        )
        return residual

    @kernel(PlainOps.delta_rule)
    def delta_rule(self, projected: Tensor, rule: DeltaRule) -> Tensor:
        rows = len(projected)
        heads = rule.value_heads
        requests = self.inputs["requests"]
        starts = self.inputs["request_starts"]
        positions = self.inputs["positions"]
        states = (
            self.states.view(-1)[self.layout.state_offsets[rule.layer] :],
            self.inputs["states"],
        )
        sizes = {
            "KEY_HEADS": rule.key_heads,
            "HEADS": heads,
            "KEY_DIM": rule.key_dim,
            "VALUE_DIM": rule.value_dim,
            "TAPS": rule.taps,
            "MAX_DRAFTS": self.max_drafts,
            "STATE_SIZE": self.states.shape[1],
        }
        inputs = rule.channels + 2 * heads
        working_rows = rows + (len(starts) - 1) * self.max_drafts
        prepared = projected.new_empty(working_rows, inputs, dtype=torch.float32)
        outputs = prepared.new_empty(working_rows, heads * rule.value_dim)
        target = projected.new_empty(rows, heads * rule.value_dim)
        key_dim = next_power_of_2(rule.key_dim)
        value_dim = next_power_of_2(rule.value_dim)
        columns = min(max(_RECURRENT_CELLS // key_dim, 1), value_dim)

        delta_rule.prepare[rows, cdiv(2 * rule.key_heads + heads, _RECURRENT_VECTORS)](
            *(projected, prepared, rule.convolution, rule.decay_rates, rule.decay_biases),
            *(*states, requests, starts, positions),
            **sizes,
            VECTORS=_RECURRENT_VECTORS,
            PADDED_DIM=max(key_dim, value_dim),
        )
        delta_rule.recur[cdiv(rule.value_dim, columns), heads, len(starts) - 1](
            *(prepared, outputs, rule.key_head_of, *states, starts, positions),
            **sizes,
            PADDED_KEY_DIM=key_dim,
            COLUMNS=columns,
            num_warps=1,
        )
        delta_rule.normalize_and_gate[rows, cdiv(heads, _RECURRENT_VECTORS)](
            *(projected, outputs, target, requests, rule.norm.weight, rule.norm.epsilon),
            CHANNELS=rule.channels,
            HEADS=heads,
            VALUE_DIM=rule.value_dim,
            MAX_DRAFTS=self.max_drafts,
            VECTORS=_RECURRENT_VECTORS,
            PADDED_DIM=value_dim,
        )
        delta_rule.save_inputs[rows, cdiv(inputs, _COLUMNS)](
            projected, *states, requests, starts, positions, **sizes, COLUMNS=_COLUMNS
        )
        return target

    @kernel(PlainOps.convolve)
    def convolve(self, projected: Tensor, convolution: Convolution) -> Tensor:
        layer, channels, taps, weights = convolution
        target = projected.new_zeros(len(projected), channels)
        short_convolution.convolve[len(projected), cdiv(channels, _COLUMNS)](
            *(projected, target, weights, self.states.view(-1)[self.layout.state_offsets[layer] :]),
            *(self.inputs[name] for name in ("states", "requests", "request_starts", "positions")),
            CHANNELS=channels,
            TAPS=taps,
            RING_LENGTH=taps + self.max_drafts,
            STATE_SIZE=self.states.shape[1],
            COLUMNS=_COLUMNS,
        )
        return target

    @kernel(PlainOps.attend)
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
            self.inputs[f"kv_places {group}"],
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
        return self._attend_to_cache(qkv, cache, group, attention) if attention.heads else qkv

    def _attend_to_cache(
        self, qkv: Tensor, cache: Tensor, group: int, attention: Attention
    ) -> Tensor:
        heads = attention.heads
        dim = attention.head_dim
        planner = self._planner(heads, attention.kv_heads, dim, attention.window)
        index = self.planners.index(planner)
        items = self.inputs[f"items {index}"]
        split_rows = self.inputs[f"split_rows {index}"]
        splits = self.inputs[f"splits {index}"], self.inputs[f"first_parts {index}"]
        target = qkv.new_empty(len(qkv), heads * dim)
        parts = qkv.new_empty(planner.most_parts(len(qkv)), heads, dim, dtype=torch.float32)
        results = target, parts, parts.new_empty(len(parts), heads)
        attention_kernels.attend[(len(items) // 3 * attention.kv_heads,)](
            qkv,
            cache,
            self.block_table,
            self.block_table.shape[1],
            group,
            self.inputs["slots"],
            self.inputs["positions"],
            self.inputs["horizons"],
            items,
            *splits,
            *results,
            attention.scale,
            planner.window,
            attention.sinks,
            attention.bias,
            BIAS_ORIGIN=attention.bias_origin,
            LOOKAHEAD=attention.lookahead,
            QUERY_GROWTH=attention.query_growth,
            GROWTH_PERIOD=attention.growth_period,
            SCORE_CAP=attention.score_cap,
            HEADS=heads,
            KV_HEADS=attention.kv_heads,
            DIM=dim,
            QKV_WIDTH=qkv.shape[1],
            BLOCK_SIZE=self.config.block_size,
            CACHE_GROUPS=self.cache_groups.count,
            TOKEN_SIZE=self.layout.token_size,
            PADDED_DIM=padded_head(dim),
            TOKENS=context_tokens(dim, qkv.element_size()),
            FEWEST_QUERIES=planner.tile_queries if self.tiles.is_invariant else FEW_ROWS,
            MOST_QUERIES=planner.tile_queries,
            num_stages=2 if qkv.element_size() == 2 else 1,
            num_warps=4 if qkv.element_size() == 2 else 8,
        )
        attention_kernels.merge_splits[len(split_rows), heads, cdiv(dim, _MERGED_COLUMNS)](
            split_rows, *splits, *results, heads, dim, MOST_SPLITS, _MERGED_COLUMNS
        )
        return target

    @kernel(PlainOps.activate)
    def _activate(self, x: Tensor, activation: Activation, is_gated: bool) -> Tensor:
        return _activate(x, activation, is_gated)

    def _for_cublas(self, matrix: DeviceMatrix) -> Tensor | None:
        """Return the weights if cuBLAS may multiply them.

        cuBLAS is the fastest, but it chooses the order of its sums by the number of rows.
        """
        return None if self.config.batch_invariant else matrix.floats


def _activate(x: Tensor, activation: Activation, is_gated: bool) -> Tensor:
    width = x.shape[1] // (1 + is_gated)
    target = x.new_empty(len(x), width)
    slope, cubic, is_exact_gelu, limit = activation
    rowwise.activate[len(x), cdiv(width, _COLUMNS)](
        x, target, float(slope), float(cubic), width, int(is_gated), is_exact_gelu, limit, _COLUMNS
    )
    return target


def _aligned(values: int) -> int:
    """Round up to keep pointers 16-byte aligned. Triton compiles slower code for any others."""
    return values + -values % 8
