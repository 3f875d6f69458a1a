"""Keeps weight matrices on the device, as floats or packed, and launches kernels that read them."""

from itertools import groupby
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
import torch
import triton.language as tl
from torch import Tensor
from torch.nn import functional
from triton import cdiv

from camshaft.protocol.quantization import Scheme
from camshaft.workers.backends.cuda.kernels import linear
from camshaft.workers.backends.cuda.packing import RUN, pack, padded_inputs
from camshaft.workers.backends.cuda.tiles import FEW_ROWS, MANY_ROWS, Tiles
from camshaft.workers.backends.interface import Activation
from camshaft.workers.ranks.gpu import making_room_for
from camshaft.workers.weights.matrices import Quantized, Stored, Weight, count_inputs

_OUTPUTS_FOR_WIDE_TILES = 16384  # with fewer, a decode's tiles would be too few to fill a GPU
_ADDED_COLUMNS = 512
_CODEBOOK_ZERO = 128
_UNQUANTIZED = Scheme(bits=0)  # how the kernels are told that a row holds floats


class RowFormat(NamedTuple):
    """How one output's weights are stored. Neighbouring parts with equal formats are joined."""

    stored_inputs: int
    inputs: range  # the ones to use
    scheme: Scheme
    order: bytes = b""  # those of `Quantized.order`


class Part(NamedTuple):
    """Consecutive outputs of a matrix that have one format."""

    rows: Tensor  # [experts x outputs, floats or bytes]
    outputs: int
    format: RowFormat
    order: Tensor | None = None  # see `Quantized`

    def in_stored_order(self, x: Tensor) -> Tensor:
        return x if self.order is None else functional.pad(x, (0, 1))[:, self.order].contiguous()

    def kernel_arguments(self) -> dict[str, Any]:
        stored_inputs, inputs, scheme, _ = self.format
        sub_scales = "float8" if scheme.has_float8_sub_scales else "int8"
        offsets = "scaled" if scheme.scales_offset else "plain"
        codebook = bytes(value + _CODEBOOK_ZERO for value in scheme.codebook)
        return {
            "weights": self.rows,
            "ROW_SIZE": self.rows.shape[1],
            "STORED_INPUTS": stored_inputs,
            "FIRST_INPUT": inputs.start,
            "INPUTS": len(inputs),
            "BITS": scheme.bits,
            "ZERO_POINT": _CODEBOOK_ZERO if codebook else scheme.zero_point,
            "GROUP_SIZE": min(scheme.group_size, RUN),
            "INPUTS_PER_SCALE": scheme.inputs_per_scale,
            "SCALE_TYPE": getattr(tl, scheme.scale_type),
            "SUB_SCALES": sub_scales if scheme.super_group_size else "none",
            "OFFSETS": offsets if scheme.has_offset else "none",
            "CODEBOOK": int.from_bytes(codebook, "little"),
            "IS_FLOAT8": scheme.has_float8_codes,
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


class Routing(NamedTuple):
    """Each expert's list of choices, as `kernels/routing.py` makes them."""

    counts: Tensor  # padded to a power of two
    lists: Tensor  # [experts, rows]
    choices: int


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
            order = torch.tensor(np.frombuffer(row_format.order, np.int32), device=device)
            joined.append(
                Part(rows, len(rows) // experts, row_format, order if len(order) else None)
            )
        return DeviceMatrix(joined, None if bias is None else _load_floats(bias, dtype, device))


def multiply(
    x: Tensor,
    matrix: DeviceMatrix,
    tiles: Tiles,
    routing: Routing | None = None,
    gate: Activation | None = None,
) -> Tensor:
    """Apply a linear layer with the Triton kernel.

    With `routing`, each choice gives a row. With `gate`, which needs a matrix of one part, the
    first half of the outputs is activated and multiplies the second.
    """
    rows = routing.choices if routing else len(x)
    target = x.new_empty(rows, sum(part.outputs for part in matrix.parts) // (2 if gate else 1))
    if not rows:
        return target
    experts = len(routing.lists) if routing else 1
    is_16_bit = x.element_size() == 2
    tile_rows = tiles.rows(rows, experts) if is_16_bit else FEW_ROWS  # or registers would spill
    # No shape depends on the routing, so the host never waits for it, and a CUDA graph can hold it.
    row_tiles = min(experts, rows) + (rows - min(experts, rows)) // tile_rows
    slope, cubic, is_exact_gelu, limit = gate or Activation(0, 0)
    first_output = 0
    for part in matrix.parts:
        columns = 128 if is_16_bit and part.outputs >= _OUTPUTS_FOR_WIDE_TILES else 64
        column_tiles = cdiv(part.outputs, columns)
        slices = 1 if routing else tiles.slices(rows, column_tiles, part.format.stored_inputs)
        is_split = slices > 1 and rows <= MANY_ROWS
        sums = x.new_empty(slices, rows, part.outputs, dtype=torch.float32) if is_split else target
        linear.multiply[column_tiles, row_tiles, slices if is_split else 1](
            part.in_stored_order(x),
            sums,
            None if is_split else matrix.bias,
            rows,
            routing.counts if routing else None,
            routing.lists if routing else None,
            routing.lists.shape[1] if routing else 0,
            float(slope),
            float(cubic),
            IS_EXACT_GELU=is_exact_gelu,
            LIMIT=limit,
            IS_GATED=gate is not None,
            PADDED_EXPERTS=len(routing.counts) if routing else 0,
            CHOICES_PER_ROW=rows // len(x),
            TARGET_WIDTH=sums.shape[-1],
            FIRST_OUTPUT=0 if is_split else first_output,
            ROWS=tile_rows,
            COLUMNS=columns,
            OUTPUTS=part.outputs,
            SLICES=slices,
            IS_SPLIT=is_split,
            **part.kernel_arguments(),
            num_stages=4 if is_16_bit else 2,
            num_warps=columns // 16 if is_16_bit else 8,
        )
        if is_split:
            linear.add_slices[rows, cdiv(part.outputs, _ADDED_COLUMNS)](
                sums,
                target,
                matrix.bias,
                TARGET_WIDTH=target.shape[1],
                FIRST_OUTPUT=first_output,
                OUTPUTS=part.outputs,
                SLICES=slices,
                COLUMNS=_ADDED_COLUMNS,
            )
        first_output += part.outputs
    return target


def look_up(indexes: Tensor, table: DeviceMatrix, dtype: torch.dtype) -> Tensor:
    """Gather rows of a packed embedding table. It is read in place, so a head can share it."""
    [part] = table.parts
    target = indexes.new_empty(len(indexes), len(part.format.inputs), dtype=dtype)
    grid = cdiv(len(indexes), FEW_ROWS), part.format.stored_inputs // RUN
    linear.look_up[grid](indexes, target, len(indexes), FEW_ROWS, **part.kernel_arguments())
    return target


def _format_of(part: Stored) -> RowFormat:
    if isinstance(part, Quantized):
        if part.order is not None:
            inputs_in_order = range(part.stored_inputs)
            return RowFormat(
                padded_inputs(part), inputs_in_order, part.scheme, part.order.tobytes()
            )
        return RowFormat(padded_inputs(part), part.inputs, part.scheme)
    inputs = count_inputs(part)
    return RowFormat(inputs, range(inputs), _UNQUANTIZED)


def _load_rows(part: Stored, dtype: torch.dtype, device: torch.device) -> Tensor:
    if isinstance(part, Quantized):
        return torch.from_numpy(pack(part)).to(device)
    return _load_floats(part, dtype, device)


def _load_floats(weight: Weight, dtype: torch.dtype, device: torch.device) -> Tensor:
    weight = np.ascontiguousarray(weight)
    if weight.dtype == ml_dtypes.bfloat16:  # `from_numpy` doesn't know this type
        tensor = torch.from_numpy(weight.view(np.int16)).view(torch.bfloat16)
    else:
        tensor = torch.from_numpy(weight)
    return tensor.to(device).to(dtype)
