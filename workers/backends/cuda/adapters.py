"""Keeps a LoRA adapter on the device, and launches `kernels/low_rank.py`."""

from collections.abc import Iterable

import torch
from torch import Tensor
from triton import cdiv

from camshaft.protocol.messages import MAX_LORA_RANK
from camshaft.workers.backends.cuda.kernels import low_rank
from camshaft.workers.backends.low_rank import Banded, Factors, in_order, to_bands

_GROUP = 128  # outputs
_MOST_RANKS = 4 * MAX_LORA_RANK  # a fused matrix has up to four parts
_SHRINKING_PROGRAMS = 12  # for a row. With four ranks each, they cover three parts of rank 16


class DeviceAdapter(list[Banded | None]):
    """The factors for each adaptable matrix, as the reference has them, and the kernels' table."""

    def __init__(
        self, factors: Iterable[list[Factors]], dtype: torch.dtype, device: torch.device
    ) -> None:
        entries = []
        for parts in factors:
            if not parts:
                self.append(None)
                entries.append([0] * 5)
                continue
            a, b, starts = map(torch.from_numpy, to_bands(parts, in_order(parts, _GROUP)))
            banded = Banded(
                a.to(device, dtype).contiguous(), b.to(device, dtype), starts.to(device)
            )
            self.append(banded)
            entries.append([*(each.data_ptr() for each in banded), len(a), b.shape[1]])
        self.table = torch.tensor(entries, dtype=torch.int64, device=device)


def add_low_rank(product: Tensor, x: Tensor, adapters: Tensor, index: int) -> Tensor:
    """`adapters` has the address of each row's table."""
    rows, outputs = product.shape
    shrunk = x.new_empty(rows, _MOST_RANKS, dtype=torch.float32)
    low_rank.shrink[rows, _SHRINKING_PROGRAMS](
        x, shrunk, adapters, index, x.shape[1], _MOST_RANKS, RANKS=4, COLUMNS=512
    )
    low_rank.expand[rows, cdiv(outputs, _GROUP)](
        product, shrunk, adapters, index, outputs, _MOST_RANKS, RANKS=16, GROUP=_GROUP
    )
    return product
