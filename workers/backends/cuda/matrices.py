"""Keeps weight matrices on the device, as floats or packed, and launches kernels that read them."""

from itertools import groupby
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from triton import cdiv

from camshaft.protocol.quantization import Scheme
from camshaft.workers.backends.cuda.kernels import linear
from camshaft.workers.backends.cuda.packing import RUN, pack, padded_inputs
from camshaft.workers.backends.cuda.tiles import FEW_ROWS
from camshaft.workers.ranks.gpu import making_room_for
from camshaft.workers.weights.matrices import Quantized, Stored, Weight, count_inputs, stack

_OUTPUTS_FOR_WIDE_TILES = 16384  # with fewer, a decode's tiles would be too few to fill a GPU
_UNQUANTIZED = Scheme(bits=0)  # how the kernels are told that a row holds floats


class RowFormat(NamedTuple):
    """How one output's weights are stored. Neighbouring parts with equal formats are joined."""

    stored_inputs: int
    inputs: range  # the ones to use
    scheme: Scheme


class Part(NamedTuple):
    """Consecutive outputs of a matrix that have one format."""

    rows: Tensor  # [experts x outputs, floats or bytes]
    outputs: int
    format: RowFormat

    def kernel_arguments(self) -> dict[str, Any]:
        stored_inputs, inputs, scheme = self.format
        return {
            "weights": self.rows,
            "ROW_SIZE": self.rows.shape[1],
            "STORED_INPUTS": stored_inputs,
            "FIRST_INPUT": inputs.start,
            "INPUTS": len(inputs),
            "BITS": scheme.bits,
            "ZERO_POINT": scheme.zero_point,
            "GROUP_SIZE": scheme.group_size,
            "INPUTS_PER_SCALE": scheme.inputs_per_scale,
            "HAS_OFFSET": scheme.has_offset,
            "RUN": RUN,
        }


class DeviceMatrix(NamedTuple):
    parts: list[Part]
    bias: Tensor | None

    @property
    def floats(self) -> Tensor | None:
        """The whole matrix as one tensor, or None if any of it is quantized."""
        is_plain = len(self.parts) == 1 and self.parts[0].format.scheme == _UNQUANTIZED
        return self.parts[0].rows if is_plain else None


class ExpertTiles(NamedTuple):
    """Tiles of rows that each go to one expert. A *choice* is one row's pick of one expert."""

    order: Tensor  # the choices, sorted by expert
    tile_experts: Tensor
    tile_starts: Tensor  # indexes into `order`
    tile_ends: Tensor


def tile_by_expert(choices: Tensor, experts: int, tile_rows: int) -> ExpertTiles:
    """Sort the choices into tiles. There are as many as any routing could need, so some are empty.

    No shape depends on the routing, so the host never waits for it, and a CUDA graph can hold it.
    """
    sorted_choices, order = choices.sort(stable=True)
    bounds = torch.searchsorted(sorted_choices, torch.arange(experts + 1, device=choices.device))
    tile_counts = (bounds.diff() + tile_rows - 1) // tile_rows
    end_tiles = tile_counts.cumsum(0)
    first_tiles = end_tiles - tile_counts
    most_tiles = len(choices) // tile_rows + min(experts, len(choices))
    tiles = torch.arange(most_tiles, device=choices.device)
    tile_experts = torch.searchsorted(end_tiles, tiles, right=True).clamp(max=experts - 1)
    starts = bounds[tile_experts] + (tiles - first_tiles[tile_experts]) * tile_rows
    return ExpertTiles(order, tile_experts, starts, bounds[tile_experts + 1])


def load_matrix(
    parts: list[Stored], bias: Weight | None, experts: int, dtype: torch.dtype, device: torch.device
) -> DeviceMatrix:
    """Join `parts`, which each hold all experts, so that each expert's outputs are adjacent."""
    joined = []
    with making_room_for("the weights", "use a smaller model or a larger tensor_parallel_size"):
        for row_format, alike in groupby(parts, _format_of):
            loaded = [_load_rows(part, dtype, device) for part in alike]
            rows = loaded[0]
            if len(loaded) > 1:
                by_expert = [part.view(experts, -1) for part in loaded]
                rows = torch.cat(by_expert, 1).view(-1, rows.shape[1])
            joined.append(Part(rows, len(rows) // experts, row_format))
        return DeviceMatrix(joined, None if bias is None else _load_floats(bias, dtype, device))


def multiply(
    x: Tensor, matrix: DeviceMatrix, tile_rows: int, experts: ExpertTiles | None = None
) -> Tensor:
    """Apply a linear layer with the Triton kernel. With `experts`, each choice gives a row."""
    rows = len(experts.order) if experts else len(x)
    tiles = len(experts.tile_starts) if experts else cdiv(rows, tile_rows)
    target = x.new_empty(rows, sum(part.outputs for part in matrix.parts))
    if not rows:
        return target
    is_16_bit = x.element_size() == 2
    first_output = 0
    for part in matrix.parts:
        columns = 128 if is_16_bit and part.outputs >= _OUTPUTS_FOR_WIDE_TILES else 64
        linear.multiply[cdiv(part.outputs, columns), tiles](
            x,
            target,
            matrix.bias,
            rows,
            *(experts or [None] * len(ExpertTiles._fields)),
            CHOICES_PER_ROW=rows // len(x),
            TARGET_WIDTH=target.shape[1],
            FIRST_OUTPUT=first_output,
            ROWS=tile_rows,
            COLUMNS=columns,
            OUTPUTS=part.outputs,
            **part.kernel_arguments(),
            num_stages=4 if is_16_bit else 2,
        )
        first_output += part.outputs
    return target


def look_up(indexes: Tensor, table: DeviceMatrix, dtype: torch.dtype) -> Tensor:
    """Gather rows of an embedding table. A packed one is read in place, so a head can share it."""
    if (floats := table.floats) is not None:
        return functional.embedding(indexes, floats)
    [part] = table.parts
    target = indexes.new_empty(len(indexes), len(part.format.inputs), dtype=dtype)
    grid = cdiv(len(indexes), FEW_ROWS), part.format.stored_inputs // RUN
    linear.look_up[grid](indexes, target, len(indexes), FEW_ROWS, **part.kernel_arguments())
    return target


def _format_of(part: Stored) -> RowFormat:
    if isinstance(part, Quantized) and part.scheme.stays_packed_on_gpu:
        return RowFormat(padded_inputs(part), part.inputs, part.scheme)
    inputs = count_inputs(part)
    return RowFormat(inputs, range(inputs), _UNQUANTIZED)


def _load_rows(part: Stored, dtype: torch.dtype, device: torch.device) -> Tensor:
    if isinstance(part, Quantized) and part.scheme.stays_packed_on_gpu:
        return torch.from_numpy(pack(part)).to(device)
    return _load_floats(stack([part]), dtype, device)


def _load_floats(weight: Weight, dtype: torch.dtype, device: torch.device) -> Tensor:
    weight = np.ascontiguousarray(weight)
    if weight.dtype == ml_dtypes.bfloat16:  # `from_numpy` doesn't know this type
        tensor = torch.from_numpy(weight.view(np.int16)).view(torch.bfloat16)
    else:
        tensor = torch.from_numpy(weight)
    return tensor.to(device).to(dtype)
