"""Tensors from GGUF files, at the places that the frontend found for them."""

import ml_dtypes
import numpy as np

from camshaft.errors import ModelError
from camshaft.protocol.gguf_tensors import GgufTensor
from camshaft.workers.weights.checkpoint import Checkpoint
from camshaft.workers.weights.matrices import Quantized, Stored, Weight

_FLOAT_TYPES = {"F32": np.float32, "F16": np.float16, "BF16": ml_dtypes.bfloat16}


class GgufCheckpoint(Checkpoint):
    def __init__(self, files: list[str], tensors: dict[str, GgufTensor], dtype: str) -> None:
        super().__init__(dtype)
        self._files, self._tensors = files, tensors

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def _read(self, name: str, shape: tuple[int, ...], part: range, axis: int) -> Stored:
        if (tensor := self._tensors.get(name)) is None:
            raise ModelError(f"{self._files[0]} has no tensor {name}. Convert the model again.")
        if _squeezed(tensor.shape) != _squeezed(shape):  # the converter drops axes of length 1
            raise ModelError(
                f"{name} has shape {list(tensor.shape)}, but the metadata of {self._files[0]} "
                f"implies {list(shape)}."
            )
        all_rows = shape[0] * (shape[1] if len(shape) == 3 else 1)
        rows = self._read_rows(name, tensor, all_rows, range(all_rows) if axis else part)
        if len(shape) == 3 and axis == 1:  # some rows of each expert
            by_expert = rows.reshape(*shape[:2], -1)[:, part.start : part.stop]
            rows = by_expert.reshape(-1, rows.shape[1])
        inputs, size = part if axis == len(shape) - 1 else range(shape[-1]), tensor.block_size
        if float_type := _FLOAT_TYPES.get(tensor.type_name):
            values: Weight = rows.view(float_type)
            if len(shape) == 1:
                return values.ravel()
            return np.ascontiguousarray(values[:, inputs.start : inputs.stop])
        first, end = inputs.start // size, -(-inputs.stop // size)
        blocks = rows.reshape(len(rows), shape[-1] // size, -1)[:, first:end]
        within = range(inputs.start - first * size, inputs.stop - first * size)
        return Quantized(tensor.type_name, blocks, size, within)

    def _read_rows(self, name: str, tensor: GgufTensor, total: int, rows: range) -> np.ndarray:
        """As bytes. A mapped file would count towards resident memory beside the packed copy."""
        path, row_bytes = self._files[tensor.file], tensor.size // total
        try:
            start = tensor.offset + rows.start * row_bytes
            data = np.fromfile(path, np.uint8, len(rows) * row_bytes, offset=start)
            data = data.reshape(len(rows), row_bytes)
        except (OSError, ValueError) as error:
            raise ModelError(f"Can't read {name} from {path}: {error}") from None
        if head_dim := tensor.interleaved_head_dim:  # a rank's rows are whole heads
            pairs = data.reshape(-1, head_dim // 2, 2, row_bytes)
            return pairs.swapaxes(1, 2).reshape(data.shape)
        return data


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [length for length in shape if length != 1]
