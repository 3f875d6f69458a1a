"""A matrix as a checkpoint stores it: floats, or blocks of a quantized GGUF type."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

Weight = NDArray[Any]  # bfloat16, float16 or float32


@dataclass(frozen=True)
class Quantized:
    type_name: str
    blocks: NDArray[np.uint8]  # [outputs, blocks, a block's bytes]
    block_size: int  # the inputs in a block
    inputs: range  # among those of `blocks`. A rank's share may begin and end within a block

    def __len__(self) -> int:
        return len(self.blocks)

    def to_floats(self) -> Weight:
        import gguf

        kind = gguf.GGMLQuantizationType[self.type_name]
        whole = gguf.dequantize(self.blocks.reshape(len(self), -1), kind)
        return np.ascontiguousarray(whole[:, self.inputs.start : self.inputs.stop])


Stored = Weight | Quantized  # [outputs, inputs]


def stack(parts: Sequence[Stored]) -> Weight:
    """Join matrices that share an input into one, of floats."""
    weights = [part.to_floats() if isinstance(part, Quantized) else part for part in parts]
    if len({weight.dtype for weight in weights}) > 1:
        weights = [weight.astype(np.float32) for weight in weights]
    return np.concatenate(weights) if len(weights) > 1 else weights[0]


def join(parts: Sequence[Stored]) -> Stored:
    """Like `stack`, but matrices that are quantized alike stay so."""
    quantized = [part for part in parts if isinstance(part, Quantized)]
    if len(quantized) < len(parts) or len({part.type_name for part in quantized}) > 1:
        return stack(parts)
    if len(quantized) == 1:
        return quantized[0]
    return replace(quantized[0], blocks=np.concatenate([part.blocks for part in quantized]))


def take_rows(matrix: Stored, rows: NDArray[np.int64]) -> Stored:
    if isinstance(matrix, Quantized):
        return replace(matrix, blocks=matrix.blocks[rows])
    return matrix[rows]
