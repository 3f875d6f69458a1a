"""The CPU's `Ops`. They compute nothing: each appends operations to a table, to be run later."""

from typing import NamedTuple

import numpy as np

from camshaft.config import EngineConfig
from camshaft.protocol.cache_groups import CacheGroups
from camshaft.protocol.model_config import ModelConfig
from camshaft.protocol.sharding import threads_for
from camshaft.workers.backends.cpu import products
from camshaft.workers.backends.cpu.arithmetic import choose_arithmetic
from camshaft.workers.backends.cpu.codegen.attention_span import PAGE_TOKENS, Scoring, state_words
from camshaft.workers.backends.cpu.kernels import (
    attention_plan,
    delta_rule,
    kv_cache,
    operation,
    rowwise,
    short_convolution,
)
from camshaft.workers.backends.cpu.kernels.attention import (
    AttentionArguments,
    kernels_for,
)
from camshaft.workers.backends.cpu.kernels.embedding import EmbedArguments
from camshaft.workers.backends.cpu.kernels.linear import Epilogue, Matrix
from camshaft.workers.backends.cpu.packing import PackedMatrix, Packer
from camshaft.workers.backends.cpu.placement import place_worker
from camshaft.workers.backends.cpu.table import Buffer, Floats, Table, address
from camshaft.workers.backends.interface import (
    Activation,
    Attention,
    Convolution,
    DeltaRule,
    Experts,
    Norm,
    Ops,
)
from camshaft.workers.memory import lazy_zeros
from camshaft.workers.ranks.communicator import Communicator
from camshaft.workers.weights.matrices import Quantized, Stored, Weight


class AllReduce(NamedTuple):
    """A point at which the table stops, so that Python can sum a buffer over the ranks."""

    operations_before: int
    memory: Floats
    only_output_rows: bool


class Recorder(Ops):
    """Packs weights as the model loads, and records the one call of the model's `forward`."""

    # Operations hold addresses in these, so they must be allocated before `forward`.
    cache: Floats  # [pages, words]
    states: Floats  # [states, floats]

    def __init__(
        self,
        config: EngineConfig,
        shape: ModelConfig,
        communicator: Communicator,
        cache_groups: CacheGroups,
    ) -> None:
        super().__init__(config, shape, communicator, cache_groups)
        self.thread_count = threads_for(config)
        place_worker(self.shard)
        self.arithmetic = choose_arithmetic(config)
        self._packer = Packer(self.arithmetic, self.thread_count)
        self._exact_packer = Packer(self.arithmetic._replace(linear="float32"))
        self.table = Table(config.max_num_batched_tokens)
        self.all_reduces: list[AllReduce] = []
        # By the shape of a layer's attention, its plan's two lists
        self._plans: dict[tuple[int, ...], Floats] = {}
        self.planned_shapes: set[tuple[int, ...]] = set()  # so far in the program being recorded
        self._parts = lazy_zeros((attention_plan.PARTS_WORDS,), np.float32)

    def kv_size(self, kv_heads: int, head_dim: int) -> int:
        return kv_heads * self.arithmetic.page_layout(head_dim).size // (4 * PAGE_TOKENS)

    def head_state_size(self, key_dim: int, value_dim: int, taps: int) -> int:
        return delta_rule.head_sizes(key_dim, value_dim, taps + self.max_drafts).whole

    def load_matrix(self, parts: list[Stored], bias: Weight | None = None) -> PackedMatrix:
        return self._packer.pack(parts, bias, is_gated=False)

    def load_gated_matrix(
        self, gate_and_up: list[Stored], bias: Weight | None = None
    ) -> PackedMatrix:
        return self._packer.pack(gate_and_up, bias, is_gated=True)

    def load_exact_matrix(self, weight: Weight, bias: Weight | None = None) -> PackedMatrix:
        return self._exact_packer.pack([weight], bias, is_gated=False)

    def load_table(self, weight: Stored) -> PackedMatrix | Floats:
        """Keep floats row-major. In panels, each value of a row would cost a cache line."""
        if isinstance(weight, Quantized):
            return self.load_matrix([weight])
        return np.ascontiguousarray(weight, np.float32)

    def load_experts(
        self, parts: list[Stored], count: int, bias: Weight | None = None
    ) -> PackedMatrix:
        return self._packer.pack(
            parts, None if bias is None else bias.ravel(), is_gated=len(parts) == 2, experts=count
        )

    def load_parameter(self, vector: Weight) -> Floats:
        return self._packer.pack_vector(vector)

    def embed(self, table: PackedMatrix | Floats, scale: float) -> Buffer:
        return self._look_up(operation.EMBED, table, scale, self.vocabulary.start)

    def embed_positions(self, table: Floats) -> Buffer:
        return self._look_up(operation.EMBED_POSITIONS, table, 1.0, 0)

    def embed_segments(self, table: Floats) -> Buffer:
        return self._look_up(operation.EMBED_SEGMENTS, table, 1.0, 0)

    def rotary_angles(self, frequencies: Floats, scale: float, axes: Floats | None) -> Buffer:
        target = self.table.buffer(2 * len(frequencies))
        arguments = rowwise.AngleArguments(address(frequencies), scale, address(axes))
        return self.table.record(operation.ANGLES, target, target, arguments)

    def given(self, first: int, width: int) -> Buffer:
        return self.overlay(self.table.buffer(width), first, adds=False)

    def overlay(self, x: Buffer, first: int, adds: bool) -> Buffer:
        return self.table.record(operation.OVERLAY, x, x, rowwise.OverlayArguments(first, adds))

    def clamp(self, x: Buffer, lows: Floats, highs: Floats) -> Buffer:
        arguments = rowwise.ClampArguments(address(lows), address(highs))
        return self.table.record(operation.CLAMP, x, x, arguments)

    def gate(self, gate_and_up: Buffer, activation: Activation) -> Buffer:
        return products.gate(self.table, gate_and_up, activation)

    def normalize(self, x: Buffer, norm: Norm) -> Buffer:
        arguments = rowwise.NormArguments(address(norm.weight), address(norm.bias), norm.epsilon)
        return self.table.record(operation.NORMALIZE, x, self.table.like(x, x.width), arguments)

    def linear(self, x: Buffer, matrix: PackedMatrix) -> Buffer:
        return self._project(operation.LINEAR, x, matrix, Epilogue())

    def add_linear(self, residual: Buffer, x: Buffer, matrix: PackedMatrix, scale: float) -> Buffer:
        epilogue = Epilogue(residual_scale=scale)
        return products.multiply(self.table, operation.ADD_LINEAR, x, matrix, residual, epilogue)

    def add(self, residual: Buffer, x: Buffer, scale: float = 1.0) -> Buffer:
        return self.table.record(operation.ADD, x, residual, rowwise.ScaleArguments(scale))

    def scale(self, x: Buffer, factor: float) -> Buffer:
        return self.table.record(operation.SCALE, x, x, rowwise.ScaleArguments(factor))

    def multiply(self, x: Buffer, factors: Buffer) -> Buffer:
        return self.table.record(operation.MULTIPLY, factors, x)

    def multiply_by_sigmoid(self, x: Buffer, gates: Buffer) -> Buffer:
        return self.table.record(operation.MULTIPLY_BY_SIGMOID, gates, x)

    def columns(self, x: Buffer, first: int, count: int) -> Buffer:
        return self.table.record(operation.COPY, x, self.table.like(x, count), source_column=first)

    def activated_linear(self, x: Buffer, matrix: PackedMatrix, activation: Activation) -> Buffer:
        epilogue = products.activation_epilogue(activation)
        return self._project(operation.ACTIVATED_LINEAR, x, matrix, epilogue)

    def tanh_linear(self, x: Buffer, matrix: PackedMatrix) -> Buffer:
        return self._project(operation.CAPPED_LINEAR, x, matrix, Epilogue(cap=1.0))

    def gated_linear(self, x: Buffer, matrix: PackedMatrix, activation: Activation) -> Buffer:
        return products.multiply_gated(self.table, x, matrix, activation)

    def mix_experts(self, x: Buffer, router_logits: Buffer, experts: Experts) -> Buffer:
        return products.mix_experts(self.table, x, router_logits, experts)

    def attend(self, qkv: Buffer, angles: Buffer | None, attention: Attention) -> Buffer:
        place = self.layout.kv[attention.layer]
        page = self.arithmetic.page_layout(attention.head_dim)
        cache = kv_cache.LayerCache(
            start=address(self.cache[0, PAGE_TOKENS * place.offset :]),
            page_stride=self.cache.shape[1],
            head_stride=page.size // 4,
            item_bytes=page.item_bytes,
            is_integer=page.is_integer,
            keys_start=page.keys_start // 4,
            values_start=page.values_start // 4,
            block_size=self.config.block_size,
            group=place.group,
            groups=self.cache_groups.count,
        )
        store_arguments = kv_cache.StoreArguments(
            cache=cache,
            heads=attention.heads,
            kv_heads=attention.kv_heads if attention.stores_kv else 0,
            head_dim=attention.head_dim,
            rotating_pairs=angles.width // 2 if angles else 0,
            query_norm=address(attention.query_norm.weight if attention.query_norm else None),
            key_norm=address(attention.key_norm.weight if attention.key_norm else None),
            normalizes_values=attention.normalizes_values,
            epsilon=self.shape.rms_norm_eps,
        )
        self.table.record(operation.STORE_KV, angles or qkv, qkv, store_arguments)
        if not attention.heads:
            return qkv

        shape = (
            attention.heads,
            attention.kv_heads,
            attention.head_dim,
            attention.window,
            attention.lookahead,
        )
        is_first_with_plan = shape not in self.planned_shapes
        self.planned_shapes.add(shape)
        if shape not in self._plans:
            queries = self.config.max_num_batched_tokens * attention.heads
            words = attention_plan.list_words(queries, self.thread_count)
            self._plans[shape] = lazy_zeros((2, words), np.float32)
        items, merges = self._plans[shape]
        arguments = AttentionArguments(
            cache=cache,
            kernels=kernels_for(page, Scoring(attention.score_cap, attention.bias is not None)),
            plan=attention_plan.Plan(address(items), address(merges), address(self._parts)),
            is_first_with_plan=is_first_with_plan,
            heads=attention.heads,
            kv_heads=attention.kv_heads,
            head_dim=attention.head_dim,
            state_words=state_words(attention.head_dim),
            segment=attention_plan.segment_tokens(attention.window, attention.head_dim),
            scale=attention.scale,
            window=attention.window,
            lookahead=attention.lookahead,
            query_growth=attention.query_growth,
            growth_period=attention.growth_period,
            sinks=address(attention.sinks),
            bias=address(attention.bias),
            bias_origin=attention.bias_origin,
        )
        target = self.table.buffer(attention.heads * attention.head_dim)
        self.table.record(operation.ATTEND, qkv, target, arguments)
        return self.table.record(operation.MERGE_SEGMENTS, target, target, arguments)

    def delta_rule(self, projected: Buffer, rule: DeltaRule) -> Buffer:
        arguments = delta_rule.DeltaRuleArguments(
            states=address(self.states[0, self.layout.state_offsets[rule.layer] :]),
            state_stride=self.states.shape[1],
            sizes=delta_rule.head_sizes(rule.key_dim, rule.value_dim, rule.taps + self.max_drafts),
            max_drafts=self.max_drafts,
            key_heads=rule.key_heads,
            value_heads=rule.value_heads,
            key_dim=rule.key_dim,
            value_dim=rule.value_dim,
            taps=rule.taps,
            key_head_of=address(rule.key_head_of),
            convolution=address(rule.convolution),
            decay_rates=address(rule.decay_rates),
            decay_biases=address(rule.decay_biases),
            norm_weights=address(rule.norm.weight),
            epsilon=rule.norm.epsilon,
        )
        target = self.table.buffer(rule.value_heads * rule.value_dim)
        return self.table.record(operation.DELTA_RULE, projected, target, arguments)

    def convolve(self, projected: Buffer, convolution: Convolution) -> Buffer:
        arguments = short_convolution.ConvolutionArguments(
            states=address(self.states[0, self.layout.state_offsets[convolution.layer] :]),
            state_stride=self.states.shape[1],
            ring_length=convolution.taps + self.max_drafts,
            taps=convolution.taps,
            weights=address(convolution.weights),
        )
        target = self.table.buffer(convolution.channels)
        return self.table.record(operation.CONVOLVE, projected, target, arguments)

    def sum_over_ranks(self, x: Buffer) -> Buffer:
        if self.communicator.size > 1:
            recorded = len(self.table.operations)
            self.all_reduces.append(AllReduce(recorded, x.memory, x.only_output_rows))
        return x

    def keep_output_rows(self, x: Buffer) -> Buffer:
        target = self.table.buffer(x.width, only_output_rows=True)
        return self.table.record(operation.KEEP_ROWS, x, target)

    def pool(self, x: Buffer, mode: str) -> Buffer:
        kind = operation.POOL_MAX if mode == "max" else operation.POOL_SUM
        power = {"mean": 1.0, "mean_sqrt_len": 0.5, "max": 0.0}[mode]
        target = self.table.buffer(x.width, only_output_rows=True)
        return self.table.record(kind, x, target, rowwise.PoolArguments(power))

    def _project(self, kind: int, x: Buffer, matrix: PackedMatrix, epilogue: Epilogue) -> Buffer:
        target = self.table.like(x, matrix.outputs)
        return products.multiply(self.table, kind, x, matrix, target, epilogue)

    def _look_up(self, kind: int, table: PackedMatrix | Floats, scale: float, first: int) -> Buffer:
        """Record an embedding lookup in a table whose first row has the id `first`."""
        if isinstance(table, PackedMatrix):
            rows = table.outputs
            width = table.inputs
            matrix = products.describe_matrix(table.parts[0])
        else:
            rows, width = table.shape
            matrix = Matrix(address(table), operation.PLAIN_ROWS)
        target = self.table.buffer(width)
        arguments = EmbedArguments(matrix, first, first + rows, scale)
        return self.table.record(kind, target, target, arguments)
