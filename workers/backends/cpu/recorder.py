"""The CPU's `Ops`. They compute nothing: each appends operations to a table, to be run later."""

from typing import NamedTuple

import numpy as np

from camshaft.config import EngineConfig
from camshaft.protocol.cache_groups import CacheGroups
from camshaft.protocol.model_config import ModelConfig
from camshaft.workers.backends.cpu import products
from camshaft.workers.backends.cpu.arithmetic import choose_arithmetic
from camshaft.workers.backends.cpu.codegen.host import TILE_WIDTH, padded
from camshaft.workers.backends.cpu.kernels import delta_rule, kv_cache, operation, rowwise
from camshaft.workers.backends.cpu.kernels.attention import AttentionArguments
from camshaft.workers.backends.cpu.kernels.embedding import EmbedArguments
from camshaft.workers.backends.cpu.kernels.linear import Epilogue, Matrix
from camshaft.workers.backends.cpu.packing import PackedMatrix, Packer
from camshaft.workers.backends.cpu.table import Buffer, Floats, Table, address
from camshaft.workers.backends.interface import Activation, Attention, DeltaRule, Experts, Norm, Ops
from camshaft.workers.ranks.communicator import Communicator
from camshaft.workers.weights.matrices import Stored, Weight, stack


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
        self.arithmetic = choose_arithmetic(config)
        self._packer = Packer(self.arithmetic)
        self._exact_packer = Packer(self.arithmetic._replace(linear="float32"))
        self.table = Table(config.max_num_batched_tokens)
        self.all_reduces: list[AllReduce] = []
        self.queries_per_kv_head: list[int] = []  # the distinct values among the layers

    def kv_size(self, kv_heads: int, head_dim: int) -> int:
        page_words = kv_cache.page_words(head_dim, self.arithmetic.cache_format)
        return kv_heads * page_words // kv_cache.PAGE_TOKENS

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

    def load_table(self, weight: Stored) -> Floats:
        """Keep the table row-major. In panels, each value of a row would cost a cache line."""
        return np.ascontiguousarray(stack([weight]), np.float32)

    def load_experts(self, parts: list[Stored], count: int) -> PackedMatrix:
        return self._packer.pack(parts, None, is_gated=len(parts) == 2, experts=count)

    def load_parameter(self, vector: Weight) -> Floats:
        memory = np.zeros(padded(len(vector)) + TILE_WIDTH, np.float32)  # kernels read past the end
        memory[: len(vector)] = vector
        return memory[: len(vector)]

    def embed(self, table: PackedMatrix | Floats, scale: float) -> Buffer:
        return self._look_up(operation.EMBED, table, scale, self.vocabulary.start)

    def embed_positions(self, table: Floats) -> Buffer:
        return self._look_up(operation.EMBED_POSITIONS, table, 1.0, 0)

    def embed_segments(self, table: Floats) -> Buffer:
        return self._look_up(operation.EMBED_SEGMENTS, table, 1.0, 0)

    def rotary_angles(self, frequencies: Floats, scale: float) -> Buffer:
        target = self.table.buffer(2 * len(frequencies))
        arguments = rowwise.AngleArguments(address(frequencies), scale)
        return self.table.record(operation.ANGLES, target, target, arguments)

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
        cache = kv_cache.LayerCache(
            start=address(self.cache[0, kv_cache.PAGE_TOKENS * place.offset :]),
            page_stride=self.cache.shape[1],
            head_stride=kv_cache.page_words(attention.head_dim, self.arithmetic.cache_format),
            format=self.arithmetic.cache_format,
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

        queries_per_kv_head = attention.heads // attention.kv_heads
        if queries_per_kv_head not in self.queries_per_kv_head:
            self.queries_per_kv_head.append(queries_per_kv_head)
        arguments = AttentionArguments(
            cache=cache,
            heads=attention.heads,
            kv_heads=attention.kv_heads,
            head_dim=attention.head_dim,
            scale=attention.scale,
            window=attention.window,
            query_split=self.queries_per_kv_head.index(queries_per_kv_head),
        )
        target = self.table.buffer(attention.heads * attention.head_dim)
        return self.table.record(operation.ATTEND, qkv, target, arguments)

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
