"""Weight matrices on the device, and the launches of the kernels that read them."""

from itertools import groupby
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from triton import cdiv

from camshaft.workers.backends.cuda.kernels import linear
from camshaft.workers.backends.cuda.packing import PACKINGS, RUN, Packing, pack, padded_inputs
from camshaft.workers.backends.cuda.tiles import FEW_ROWS
from camshaft.workers.ranks.gpu import making_room_for
from camshaft.workers.weights.matrices import Quantized, Stored, Weight, stack

_OUTPUTS_FOR_WIDE_TILES = 16384  # with fewer, a decode's tiles would be too few to fill a GPU


class Form(NamedTuple):
    """What parts must have in common to be joined."""

    depth: int  # the inputs that a row holds
    inputs: range  # of those, the ones to use
    packing: Packing


class Part(NamedTuple):
    """Consecutive outputs that are stored alike."""

    rows: Tensor  # [experts x outputs, floats or bytes]
    outputs: int
    form: Form

    def describe(self) -> tuple[Any, ...]:
        """The kernels' last arguments."""
        depth, inputs, packing = self.form
        return self.rows, self.rows.shape[1], depth, inputs.start, len(inputs), *packing, RUN


class DeviceMatrix(NamedTuple):
    parts: list[Part]
    bias: Tensor | None

    @property
    def floats(self) -> Tensor | None:
        """The whole matrix, unless any of it is quantized."""
        is_plain = len(self.parts) == 1 and not self.parts[0].form.packing.bits
        return self.parts[0].rows if is_plain else None


class ExpertTiles(NamedTuple):
    """The arguments of these names in `linear.multiply`."""

    order: Tensor
    tile_experts: Tensor
    tile_starts: Tensor
    tile_ends: Tensor


def load_matrix(
    parts: list[Stored], bias: Weight | None, experts: int, dtype: torch.dtype, device: torch.device
) -> DeviceMatrix:
    """Each of `parts` holds all experts. Once joined, each expert holds all parts."""
    joined = []
    with making_room_for("the weights", "use a smaller model or a larger tensor_parallel_size"):
        for form, alike in groupby(parts, _form_of):
            loaded = [_load_rows(each, form, dtype, device) for each in alike]
            rows = loaded[0]
            if len(loaded) > 1:
                rows = torch.cat([each.view(experts, -1) for each in loaded], 1).view(
                    -1, rows.shape[1]
                )
            joined.append(Part(rows, len(rows) // experts, form))
        return DeviceMatrix(joined, None if bias is None else _load_floats(bias, dtype, device))


def multiply(
    x: Tensor, matrix: DeviceMatrix, tile_rows: int, experts: ExpertTiles | None = None
) -> Tensor:
    rows = len(experts.order) if experts else len(x)
    tiles = len(experts.tile_starts) if experts else cdiv(rows, tile_rows)
    target, first_output = x.new_empty(rows, sum(part.outputs for part in matrix.parts)), 0
    for part in matrix.parts if rows else ():
        is_wide = part.outputs >= _OUTPUTS_FOR_WIDE_TILES and x.element_size() == 2
        columns = 128 if is_wide else 64
        linear.multiply[cdiv(part.outputs, columns), tiles](
            *(x, target, matrix.bias, rows, *(experts or [None] * 4), rows // len(x)),
            *(target.shape[1], first_output, tile_rows, columns, part.outputs, *part.describe()),
            num_stages=4 if x.element_size() == 2 else 2,
        )
        first_output += part.outputs
    return target


def look_up(indexes: Tensor, table: DeviceMatrix, dtype: torch.dtype) -> Tensor:
    if (floats := table.floats) is not None:
        return functional.embedding(indexes, floats)
    [part] = table.parts
    target = indexes.new_empty(len(indexes), len(part.form.inputs), dtype=dtype)
    grid = cdiv(len(indexes), FEW_ROWS), part.form.depth // RUN
    linear.look_up[grid](indexes, target, len(indexes), FEW_ROWS, *part.describe())
    return target


def _form_of(part: Stored) -> Form:
    if isinstance(part, Quantized) and part.type_name in PACKINGS:
        return Form(padded_inputs(part), part.inputs, PACKINGS[part.type_name])
    inputs = len(part.inputs) if isinstance(part, Quantized) else part.shape[1]
    return Form(inputs, range(inputs), Packing())


def _load_rows(part: Stored, form: Form, dtype: torch.dtype, device: torch.device) -> Tensor:
    if isinstance(part, Quantized) and form.packing.bits:
        return torch.from_numpy(pack(part)).to(device)
    return _load_floats(stack([part]), dtype, device)


def _load_floats(weight: Weight, dtype: torch.dtype, device: torch.device) -> Tensor:
    weight = np.ascontiguousarray(weight)
    if weight.dtype == ml_dtypes.bfloat16:  # torch doesn't know numpy's
        tensor = torch.from_numpy(weight.view(np.int16)).view(torch.bfloat16)
    else:
        tensor = torch.from_numpy(weight)
    return tensor.to(device).to(dtype)
