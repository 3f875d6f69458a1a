"""The reference back end's operations, on the GPU's own weights and caches.

The kernels are checked against them, and they serve in place of any kernel that has failed.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from camshaft.workers.backends.cuda.matrices import DeviceMatrix, Part
from camshaft.workers.backends.cuda.packing import unpack
from camshaft.workers.backends.reference import ReferenceBackend

_WEIGHTS_AT_ONCE = 1 << 24  # are widened to float32


class PlainOps(ReferenceBackend):
    def run(self, operation: Callable[..., Tensor], *arguments: Any) -> Tensor:
        """Run one of this class's operations in float32, and round its result as a kernel would."""
        wide = (
            each.float() if isinstance(each, Tensor) and each.is_floating_point() else each
            for each in arguments
        )
        return operation(self, *wide).to(self.cache.dtype).contiguous()

    def linear(self, x: Tensor, matrix: DeviceMatrix) -> Tensor:
        pieces = [
            functional.linear(part.in_stored_order(x), self._weights(part, rows))
            for part in matrix.parts
            for rows in part.rows.split_with_sizes(_cut(len(part.rows), x.shape[1]))
        ]
        result = torch.cat(pieces, dim=1)
        return result if matrix.bias is None else result + matrix.bias

    def look_up(self, indexes: Tensor, table: DeviceMatrix) -> Tensor:
        [part] = table.parts
        return self._weights(part, part.rows[indexes])

    def one_expert(self, matrices: DeviceMatrix, expert: int) -> DeviceMatrix:
        parts = [
            part._replace(rows=part.rows.narrow(0, expert * part.outputs, part.outputs))
            for part in matrices.parts
        ]
        return DeviceMatrix(parts, None if matrices.bias is None else matrices.bias[expert])

    def _weights(self, part: Part, rows: Tensor) -> Tensor:
        stored_inputs, inputs, scheme, _ = part.format
        if not scheme.bits:
            return rows.float()
        weights = unpack(rows, scheme, stored_inputs)[:, inputs.start : inputs.stop]
        return weights.to(self.cache.dtype).float()


def _cut(outputs: int, inputs: int) -> list[int]:
    at_once = max(_WEIGHTS_AT_ONCE // inputs, 1)
    return [min(at_once, outputs - first) for first in range(0, outputs, at_once)]
