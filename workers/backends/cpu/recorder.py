"""The operations that models call. Here they compute nothing: each appends to a table."""

import weakref
from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from camshaft.config import EngineConfig
from camshaft.protocol.model_config import ModelConfig
from camshaft.workers.backends.cpu.arithmetic import choose_arithmetic
from camshaft.workers.backends.cpu.codegen.host import TILE_ROWS, TILE_WIDTH, padded
from camshaft.workers.backends.cpu.kernels import operation
from camshaft.workers.backends.cpu.packing import PackedMatrix, Packer, Panels
from camshaft.workers.backends.cpu.quantized.kernels import kernels_for
from camshaft.workers.backends.cpu.quantized.tile import tile_rows
from camshaft.workers.backends.interface import Activation, Attention, Norm, Ops
from camshaft.workers.memory import lazy_zeros
from camshaft.workers.ranks.group import Group
from camshaft.workers.weights.matrices import Stored, Weight

Floats = NDArray[np.float32]

_CACHE_LINE_FLOATS = 16


class Buffer:
    """Where some activations will be when the table runs."""

    def __init__(self, memory: Floats, width: int, only_output_rows: bool) -> None:
        self.memory, self.width, self.only_output_rows = memory, width, only_output_rows


class SumOverRanks(NamedTuple):
    """An all-reduce. The table is run up to this point, and Python then calls torch.distributed."""

    operations_before: int
    memory: Floats
    only_output_rows: bool


class Recorder(Ops):
    cache: Floats  # [pages, layers, ...], needed before `attend`

    def __init__(self, config: EngineConfig, shape: ModelConfig, group: Group) -> None:
        super().__init__(config, shape, group)
        self.arithmetic = choose_arithmetic(config)
        self._packer, self.cache_format = Packer(self.arithmetic), self.arithmetic.cache_format
        self._operations: list[dict[str, float]] = []
        self._spare: defaultdict[tuple[int, int], list[Floats]] = defaultdict(list)
        self.sums: list[SumOverRanks] = []

    def recorded(self) -> NDArray[Any]:
        """The table. It holds bare addresses, so this object and the model must outlive it."""
        names = operation.OPERATION.names or ()
        rows = [tuple(fields.get(name, 0) for name in names) for fields in self._operations]
        return np.array(rows, operation.OPERATION)

    def load_matrix(self, parts: list[Stored], bias: Weight | None = None) -> PackedMatrix:
        return self._packer.pack(parts, bias, is_gated=False)

    def load_gated_matrix(
        self, gate_and_up: list[Stored], bias: Weight | None = None
    ) -> PackedMatrix:
        return self._packer.pack(gate_and_up, bias, is_gated=True)

    def load_parameter(self, vector: Weight) -> Floats:
        memory = np.zeros(padded(len(vector)), np.float32)
        memory[: len(vector)] = vector
        return memory[: len(vector)]

    def embed(self, table: PackedMatrix, scale: float) -> Buffer:
        return self._look_up(operation.EMBED, table, scale, self.shard.vocabulary.start)

    def embed_positions(self, table: PackedMatrix) -> Buffer:
        return self._look_up(operation.EMBED_POSITIONS, table, 1.0, 0)

    def rotary_angles(self, frequencies: Floats) -> Buffer:
        target = self._buffer(2 * len(frequencies), only_output_rows=False)
        return self._record(operation.ANGLES, target, target, weights=frequencies.ctypes.data)

    def normalize(self, x: Buffer, norm: Norm) -> Buffer:
        target = self._buffer(x.width, x.only_output_rows)
        addresses = {"weights": _address(norm.weight), "bias": _address(norm.bias)}
        return self._record(operation.NORMALIZE, x, target, epsilon=norm.epsilon, **addresses)

    def linear(self, x: Buffer, matrix: PackedMatrix, max_rows: int | None = None) -> Buffer:
        target = self._buffer(matrix.outputs, x.only_output_rows, max_rows)
        return self._multiply(operation.LINEAR, x, matrix, target)

    def add_linear(self, residual: Buffer, x: Buffer, matrix: PackedMatrix) -> Buffer:
        return self._multiply(operation.ADD_LINEAR, x, matrix, residual)

    def add(self, residual: Buffer, x: Buffer) -> Buffer:
        return self._record(operation.ADD, x, residual)

    def activated_linear(self, x: Buffer, matrix: PackedMatrix, activation: Activation) -> Buffer:
        return self._activate(operation.ACTIVATED_LINEAR, x, matrix, activation)

    def gated_linear(self, x: Buffer, matrix: PackedMatrix, activation: Activation) -> Buffer:
        if len(matrix.parts) == 1:
            return self._activate(operation.GATED_LINEAR, x, matrix, activation)
        both, how = self.linear(x, matrix), {"scale": activation.slope, "cubic": activation.cubic}
        target = self._buffer(both.width // 2, x.only_output_rows)
        return self._record(operation.GATE, both, target, **how)

    def attend(self, qkv: Buffer, angles: Buffer | None, attention: Attention) -> Buffer:
        fields = {
            "cache": _address(self.cache[0, attention.layer]),
            "page_stride": self.cache[0].size,
            "cache_format": self.cache_format,
            "heads": self.heads,
            "kv_heads": self.kv_heads,
            "head_dim": self.shape.head_dim,
            "block_size": self.config.block_size,
            "scale": attention.scale,
            "window": attention.window,
        }
        if attention.query_norm and attention.key_norm:
            fields["query_norm"] = _address(attention.query_norm.weight)
            fields["key_norm"] = _address(attention.key_norm.weight)
            fields["epsilon"] = attention.key_norm.epsilon
        self._record(operation.STORE_KV, angles or qkv, qkv, rotates=bool(angles), **fields)
        target = self._buffer(self.heads * self.shape.head_dim, only_output_rows=False)
        return self._record(operation.ATTEND, qkv, target, **fields)

    def sum_over_ranks(self, x: Buffer) -> Buffer:
        if self.group.size > 1:
            self.sums.append(SumOverRanks(len(self._operations), x.memory, x.only_output_rows))
        return x

    def keep_output_rows(self, x: Buffer) -> Buffer:
        return self._record(operation.KEEP_ROWS, x, self._buffer(x.width, only_output_rows=True))

    def _look_up(self, kind: int, table: PackedMatrix, scale: float, first: int) -> Buffer:
        target = self._buffer(table.inputs, only_output_rows=False)
        held = {"first_token": first, "end_token": first + table.outputs}
        return self._record(kind, target, target, scale=scale, **held, **_fields(table.parts[0]))

    def _activate(self, kind: int, x: Buffer, matrix: PackedMatrix, how: Activation) -> Buffer:
        target = self._buffer(matrix.outputs, x.only_output_rows)
        return self._multiply(kind, x, matrix, target, scale=how.slope, cubic=how.cubic)

    def _multiply(
        self, kind: int, x: Buffer, matrix: PackedMatrix, target: Buffer, **fields: float
    ) -> Buffer:
        first_output = 0
        for part in matrix.parts:  # each overwrites the padding that the last one wrote
            self._record(kind, self._round(x, part), target, **fields, **_fields(part))
            self._operations[-1]["target"] += 4 * first_output
            first_output += part.outputs
        return target

    def _round(self, x: Buffer, part: Panels) -> Buffer:
        """The activations in the form that these weights multiply."""
        if part.layout:
            words = part.blocks * part.layout.activation_words
        elif part.weight_format == operation.INT16_PAIRS:
            words = (x.width + 1) // 2 + 1
        elif part.weight_format == operation.BFLOAT16_PAIRS:
            words = (x.width + 1) // 2
        else:
            return x
        rounded = self._buffer(words, x.only_output_rows)
        return self._record(operation.ROUND, x, rounded, **_fields(part))

    def _buffer(self, width: int, only_output_rows: bool, max_rows: int | None = None) -> Buffer:
        # A matrix's last part may write a whole tile past the end. And rows are an odd number of
        # cache lines apart, or those of a power-of-two width would share one cache set.
        lines = -(-(padded(width) + TILE_WIDTH) // _CACHE_LINE_FLOATS) | 1
        shape = max_rows or self.config.max_num_batched_tokens, lines * _CACHE_LINE_FLOATS
        spare = self._spare[shape]
        memory = spare.pop() if spare else lazy_zeros(shape, np.float32, huge_pages=True)
        buffer = Buffer(memory, width, only_output_rows)
        # Operations run in the order recorded, so memory is free once the model lets go of it.
        weakref.finalize(buffer, spare.append, memory)
        return buffer

    def _record(self, kind: int, source: Buffer, target: Buffer, **fields: float) -> Buffer:
        fields.update(kind=kind, only_output_rows=target.only_output_rows)
        fields["max_rows"] = len(target.memory)
        for role, buffer in (("source", source), ("target", target)):
            fields[role] = buffer.memory.ctypes.data
            fields[f"{role}_stride"] = buffer.memory.shape[1]
            fields[f"{role}_width"] = buffer.width
        self._operations.append(fields)
        return target


def _fields(part: Panels) -> dict[str, int]:
    fields = {
        "weights": part.planes.ctypes.data,
        "weight_format": part.weight_format,
        "panels": part.planes.shape[1],
        "plane_stride": part.planes.strides[0] // 4,
        "weight_scales": _address(part.scales),
        "bias": _address(part.bias),
        "tile_rows": TILE_ROWS,
    }
    if layout := part.layout:
        fields |= kernels_for(layout)._asdict() | {
            "tile_rows": tile_rows(layout),
            "blocks": part.blocks,
            "first_input": part.first_input,
            "strip_bytes": layout.strip_bytes(part.blocks),
            "numbers_offset": layout.numbers_offset(part.blocks),
            "unpacked_strip_bytes": layout.unpacked().strip_bytes(part.blocks),
        }
    return fields


def _address(memory: Floats | None) -> int:
    return 0 if memory is None else memory.ctypes.data
