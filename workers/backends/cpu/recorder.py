"""The operations that models call. Here they compute nothing: each appends to a table."""

from typing import NamedTuple

import numpy as np

from camshaft.config import EngineConfig
from camshaft.protocol.cache_groups import CacheGroups
from camshaft.protocol.model_config import ModelConfig
from camshaft.workers.backends.cpu import products
from camshaft.workers.backends.cpu.arithmetic import choose_arithmetic
from camshaft.workers.backends.cpu.codegen.host import TILE_WIDTH, padded
from camshaft.workers.backends.cpu.kernels import delta_rule, kv_cache, operation
from camshaft.workers.backends.cpu.packing import PackedMatrix, Packer
from camshaft.workers.backends.cpu.table import Buffer, Floats, Table, address
from camshaft.workers.backends.interface import Activation, Attention, DeltaRule, Experts, Norm, Ops
from camshaft.workers.ranks.communicator import Communicator
from camshaft.workers.weights.matrices import Stored, Weight, stack


class SumOverRanks(NamedTuple):
    """An all-reduce. The table is run up to this point, and Python then calls torch.distributed."""

    operations_before: int
    memory: Floats
    only_output_rows: bool


class Recorder(Ops):
    # Both are needed before the model's `forward`.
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
        self._packer, self.cache_format = Packer(self.arithmetic), self.arithmetic.cache_format
        self._exact_packer = Packer(self.arithmetic._replace(linear="float32"))
        self.table = Table(config.max_num_batched_tokens)
        self.sums: list[SumOverRanks] = []
        self.query_groups: list[int] = []  # each number of queries to a KV head that occurs

    def kv_size(self, kv_heads: int, head_dim: int) -> int:
        return kv_heads * kv_cache.page_words(head_dim, self.cache_format) // kv_cache.PAGE_TOKENS

    def head_state_size(self, key_dim: int, value_dim: int, taps: int) -> int:
        return delta_rule.head_floats(key_dim, value_dim, taps + self.max_drafts)

    def load_matrix(self, parts: list[Stored], bias: Weight | None = None) -> PackedMatrix:
        return self._packer.pack(parts, bias, is_gated=False)

    def load_gated_matrix(
        self, gate_and_up: list[Stored], bias: Weight | None = None
    ) -> PackedMatrix:
        return self._packer.pack(gate_and_up, bias, is_gated=True)

    def load_exact_matrix(self, weight: Weight, bias: Weight | None = None) -> PackedMatrix:
        return self._exact_packer.pack([weight], bias, is_gated=False)

    def load_table(self, weight: Stored) -> Floats:
        """In panels, one row's values would each lie in a cache line of their own."""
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
        target, weights = self.table.buffer(2 * len(frequencies)), address(frequencies)
        return self.table.record(operation.ANGLES, target, target, weights=weights, scale=scale)

    def normalize(self, x: Buffer, norm: Norm) -> Buffer:
        fields = {
            "weights": address(norm.weight),
            "bias": address(norm.bias),
            "epsilon": norm.epsilon,
        }
        return self.table.record(operation.NORMALIZE, x, self.table.like(x, x.width), **fields)

    def linear(self, x: Buffer, matrix: PackedMatrix) -> Buffer:
        target = self.table.like(x, matrix.outputs)
        return products.multiply(self.table, operation.LINEAR, x, matrix, target)

    def add_linear(self, residual: Buffer, x: Buffer, matrix: PackedMatrix, scale: float) -> Buffer:
        return products.multiply(self.table, operation.ADD_LINEAR, x, matrix, residual, scale=scale)

    def add(self, residual: Buffer, x: Buffer, scale: float = 1.0) -> Buffer:
        return self.table.record(operation.ADD, x, residual, scale=scale)

    def scale(self, x: Buffer, factor: float) -> Buffer:
        return self.table.record(operation.SCALE, x, x, scale=factor)

    def multiply(self, x: Buffer, factors: Buffer) -> Buffer:
        return self.table.record(operation.MULTIPLY, factors, x)

    def multiply_by_sigmoid(self, x: Buffer, gates: Buffer) -> Buffer:
        return self.table.record(operation.MULTIPLY_BY_SIGMOID, gates, x)

    def columns(self, x: Buffer, first: int, count: int) -> Buffer:
        target = self.table.record(operation.COPY, x, self.table.like(x, count))
        self.table.operations[-1]["source"] += 4 * first
        return target

    def activated_linear(self, x: Buffer, matrix: PackedMatrix, activation: Activation) -> Buffer:
        how, target = products.activation_fields(activation), self.table.like(x, matrix.outputs)
        return products.multiply(self.table, operation.ACTIVATED_LINEAR, x, matrix, target, **how)

    def tanh_linear(self, x: Buffer, matrix: PackedMatrix) -> Buffer:
        target = self.table.like(x, matrix.outputs)
        return products.multiply(self.table, operation.CAPPED_LINEAR, x, matrix, target, scale=1.0)

    def gated_linear(self, x: Buffer, matrix: PackedMatrix, activation: Activation) -> Buffer:
        return products.multiply_gated(self.table, x, matrix, activation)

    def mix_experts(self, x: Buffer, router_logits: Buffer, experts: Experts) -> Buffer:
        return products.mix_experts(self.table, x, router_logits, experts)

    def attend(self, qkv: Buffer, angles: Buffer | None, attention: Attention) -> Buffer:
        place, query_group = self.layout.kv[attention.layer], attention.heads // attention.kv_heads
        if query_group not in self.query_groups:
            self.query_groups.append(query_group)
        fields = {
            "cache": address(self.cache[0, kv_cache.PAGE_TOKENS * place.offset :]),
            "page_stride": self.cache.shape[1],
            "cache_format": self.cache_format,
            "cache_group": place.group,
            "cache_groups": self.cache_groups.count,
            "block_size": self.config.block_size,
            "heads": attention.heads,
            "kv_heads": attention.kv_heads,
            "head_dim": attention.head_dim,
            "scale": attention.scale,
            "window": attention.window,
            "query_split": self.query_groups.index(query_group),
            "rotating_pairs": angles.width // 2 if angles else 0,
            "stores_kv": attention.stores_kv,
            "query_norm": address(attention.query_norm.weight if attention.query_norm else None),
            "key_norm": address(attention.key_norm.weight if attention.key_norm else None),
            "normalizes": attention.normalizes_values,
            "epsilon": self.shape.rms_norm_eps,
        }
        self.table.record(operation.STORE_KV, angles or qkv, qkv, **fields)
        target = self.table.buffer(attention.heads * attention.head_dim)
        return self.table.record(operation.ATTEND, qkv, target, **fields)

    def delta_rule(self, projected: Buffer, rule: DeltaRule) -> Buffer:
        return self.table.record(
            operation.DELTA_RULE,
            projected,
            self.table.buffer(rule.value_heads * rule.value_dim),
            states=address(self.states[0, self.layout.state_offsets[rule.layer] :]),
            state_stride=self.states.shape[1],
            heads=rule.value_heads,
            kv_heads=rule.key_heads,
            head_dim=rule.key_dim,
            value_dim=rule.value_dim,
            taps=rule.taps,
            max_drafts=self.max_drafts,
            key_head_of=address(rule.key_head_of),
            convolution=address(rule.convolution),
            decay_rates=address(rule.decay_rates),
            decay_biases=address(rule.decay_biases),
            weights=address(rule.norm.weight),
            epsilon=rule.norm.epsilon,
        )

    def sum_over_ranks(self, x: Buffer) -> Buffer:
        if self.communicator.size > 1:
            self.sums.append(SumOverRanks(len(self.table.operations), x.memory, x.only_output_rows))
        return x

    def keep_output_rows(self, x: Buffer) -> Buffer:
        target = self.table.buffer(x.width, only_output_rows=True)
        return self.table.record(operation.KEEP_ROWS, x, target)

    def pool(self, x: Buffer, mode: str) -> Buffer:
        kind = operation.POOL_MAX if mode == "max" else operation.POOL_SUM
        power = {"mean": 1.0, "mean_sqrt_len": 0.5, "max": 0.0}[mode]
        target = self.table.buffer(x.width, only_output_rows=True)
        return self.table.record(kind, x, target, scale=power)

    def _look_up(self, kind: int, table: PackedMatrix | Floats, scale: float, first: int) -> Buffer:
        if isinstance(table, PackedMatrix):
            rows, width = table.outputs, table.inputs
            fields = products.matrix_fields(table.parts[0])
        else:
            rows, width = table.shape
            fields = {"weights": address(table), "weight_format": operation.PLAIN_ROWS}
        fields.update(first_token=first, end_token=first + rows)
        target = self.table.buffer(width)
        return self.table.record(kind, target, target, scale=scale, **fields)
