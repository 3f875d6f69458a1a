"""The operations that models call. Here they compute nothing: each appends to a table."""

import weakref
from collections import defaultdict
from typing import Any

import numpy as np
from numpy.typing import NDArray

from camshaft.config import EngineConfig
from camshaft.model_config import ModelConfig
from camshaft.workers.backends.cpu import operation
from camshaft.workers.backends.cpu.host import padded
from camshaft.workers.backends.cpu.packing import PackedMatrix, Packer
from camshaft.workers.checkpoint import Weight
from camshaft.workers.memory import lazy_zeros

Floats = NDArray[np.float32]

_CACHE_LINE_FLOATS = 16


class Buffer:
    """Where some activations will be when the table runs."""

    def __init__(self, memory: Floats, width: int, only_output_rows: bool) -> None:
        self.memory, self.width, self.only_output_rows = memory, width, only_output_rows


class Recorder:
    cache: Floats  # [layers, ...], needed before `attend`

    def __init__(self, config: EngineConfig, shape: ModelConfig) -> None:
        self._config, self._shape = config, shape
        self._packer = Packer()
        self._operations: list[dict[str, float]] = []
        self._spare: defaultdict[tuple[int, int], list[Floats]] = defaultdict(list)

    def recorded(self) -> NDArray[Any]:
        """The table. It holds bare addresses, so this object and the model must outlive it."""
        names = operation.OPERATION.names or ()
        rows = [tuple(fields.get(name, 0) for name in names) for fields in self._operations]
        return np.array(rows, operation.OPERATION)

    def load_matrix(self, weight: Weight, bias: Weight | None = None) -> PackedMatrix:
        return self._packer.pack(weight, bias)

    def load_gated_matrix(self, gate_then_up: Weight, bias: Weight | None = None) -> PackedMatrix:
        return self._packer.pack_gated(gate_then_up, bias)

    def load_parameter(self, vector: Weight) -> Floats:
        memory = np.zeros(padded(len(vector)), np.float32)
        memory[: len(vector)] = vector
        return memory[: len(vector)]

    def embed(self, table: PackedMatrix) -> Buffer:
        target = self._buffer(table.panels.shape[1], only_output_rows=False)
        return self._record(operation.EMBED, target, target, **_matrix_fields(table))

    def rotary_angles(self, frequencies: Floats) -> Buffer:
        target = self._buffer(2 * len(frequencies), only_output_rows=False)
        return self._record(operation.ANGLES, target, target, weights=frequencies.ctypes.data)

    def rms_norm(self, x: Buffer, weight: Floats, epsilon: float) -> Buffer:
        target = self._buffer(x.width, x.only_output_rows)
        return self._record(
            operation.RMS_NORM, x, target, weights=weight.ctypes.data, epsilon=epsilon
        )

    def linear(self, x: Buffer, matrix: PackedMatrix, max_rows: int | None = None) -> Buffer:
        target = self._buffer(matrix.outputs, x.only_output_rows, max_rows)
        return self._record(operation.LINEAR, x, target, **_matrix_fields(matrix))

    def add_linear(self, residual: Buffer, x: Buffer, matrix: PackedMatrix) -> Buffer:
        return self._record(operation.ADD_LINEAR, x, residual, **_matrix_fields(matrix))

    def silu_gated_linear(self, x: Buffer, matrix: PackedMatrix) -> Buffer:
        target = self._buffer(matrix.outputs, x.only_output_rows)
        return self._record(operation.GATED_LINEAR, x, target, **_matrix_fields(matrix))

    def attend(self, qkv: Buffer, angles: Buffer, layer: int) -> Buffer:
        fields = {
            "cache": self.cache[layer].ctypes.data,
            "heads": self._shape.num_attention_heads,
            "kv_heads": self._shape.num_key_value_heads,
            "head_dim": self._shape.head_dim,
            "block_size": self._config.block_size,
        }
        self._record(operation.STORE_KV, angles, qkv, **fields)
        target = self._buffer(fields["heads"] * fields["head_dim"], only_output_rows=False)
        return self._record(operation.ATTEND, qkv, target, **fields)

    def keep_output_rows(self, x: Buffer) -> Buffer:
        return self._record(operation.KEEP_ROWS, x, self._buffer(x.width, only_output_rows=True))

    def _buffer(self, width: int, only_output_rows: bool, max_rows: int | None = None) -> Buffer:
        # Without the extra cache line, rows of a power-of-two width would share one cache set.
        shape = max_rows or self._config.max_num_batched_tokens, padded(width) + _CACHE_LINE_FLOATS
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


def _matrix_fields(matrix: PackedMatrix) -> dict[str, int]:
    return {
        "weights": matrix.panels.ctypes.data,
        "weight_format": matrix.weight_format,
        "panels": len(matrix.panels),
        "bias": 0 if matrix.bias is None else matrix.bias.ctypes.data,
    }
