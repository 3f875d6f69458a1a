"""Reads tensors from GGUF files. The frontend has already found where each one is."""

import math

import ml_dtypes
import numpy as np

from camshaft.errors import ModelError
from camshaft.protocol.gguf_tensors import GgufTensor
from camshaft.workers.weights.checkpoint import Checkpoint
from camshaft.workers.weights.gguf_blocks import DECODERS
from camshaft.workers.weights.matrices import Array, Quantized, Stored

_FLOAT_TYPES = {"F32": np.float32, "F16": np.float16, "BF16": ml_dtypes.bfloat16}


class GgufCheckpoint(Checkpoint):
    def __init__(self, files: list[str], tensors: dict[str, GgufTensor], dtype: str) -> None:
        super().__init__(dtype)
        self._files = files
        self._tensors = tensors

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def _read(self, name: str, shape: tuple[int, ...], part: range, axis: int) -> Stored:
        tensor = self._find(name, shape)
        is_stack = len(shape) == 3  # [experts, outputs, inputs]
        all_rows = math.prod(shape[:2]) if is_stack else shape[0]
        each = all_rows // shape[0]
        wanted = range(part.start * each, part.stop * each) if axis == 0 else range(all_rows)
        rows = self._read_rows(name, tensor, all_rows, wanted)
        if is_stack and axis == 1:
            by_expert = rows.reshape(*shape[:2], -1)[:, part.start : part.stop]
            rows = by_expert.reshape(-1, rows.shape[1])
        inputs = part if axis == len(shape) - 1 else range(shape[-1])

        if tensor.scheme is None:
            values: Array = rows.view(_FLOAT_TYPES[tensor.type_name])
            if len(shape) == 1:
                return values.flatten()
            return values[:, inputs.start : inputs.stop].copy()  # it may outlive the file
        size = tensor.scheme.inputs_per_scale  # a GGUF block has one scale
        first = inputs.start // size
        end = math.ceil(inputs.stop / size)
        records = rows.reshape(len(rows), shape[-1] // size, -1)[:, first:end]
        used = range(inputs.start - first * size, inputs.stop - first * size)
        return Quantized(tensor.scheme, records, DECODERS[tensor.type_name], used)

    def _find(self, name: str, shape: tuple[int, ...]) -> GgufTensor:
        if (tensor := self._tensors.get(name)) is None:
            raise ModelError(f"{self._files[0]} has no tensor {name}. Convert the model again.")
        if _squeezed(tensor.shape) != _squeezed(shape):  # the converter drops axes of length 1
            raise ModelError(
                f"{name} has shape {list(tensor.shape)}, but the metadata of {self._files[0]} "
                f"implies {list(shape)}."
            )
        return tensor

    def _read_rows(self, name: str, tensor: GgufTensor, all_rows: int, rows: range) -> Array:
        """Read some of a tensor's rows, as [rows, bytes]."""
        path = self._files[tensor.file]
        row_bytes = tensor.size // all_rows
        start = tensor.offset + rows.start * row_bytes
        try:
            # Only this tensor is mapped, or the whole file would count towards resident memory.
            data: Array = np.asarray(np.memmap(path, np.uint8, "c", start, (len(rows), row_bytes)))
        except (OSError, ValueError) as error:
            raise ModelError(f"Can't read {name} from {path}: {error}") from None
        if head_dim := tensor.interleaved_head_dim:  # a rank's rows are whole heads
            pairs = data.reshape(-1, head_dim // 2, 2, row_bytes)
            return pairs.swapaxes(1, 2).reshape(data.shape)
        return data


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [length for length in shape if length != 1]
