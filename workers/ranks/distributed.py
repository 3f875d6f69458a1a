"""A group of several workers, over torch.distributed: NCCL on GPUs, and gloo on CPUs."""

import os
from typing import Any

import torch
from torch import Tensor, distributed
from torch.nn import functional

from camshaft.workers.ranks.group import Group


class DistributedGroup(Group):
    def __init__(self, rank: int, size: int, store_fd: int, on_gpus: bool) -> None:
        self.rank, self.size = rank, size
        self._device = torch.device("cuda", rank) if on_gpus else torch.device("cpu")
        # Both libraries would listen on an outside address, and so would a TCP store.
        os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
        if on_gpus:
            torch.cuda.set_device(self._device)
        else:
            torch.set_num_threads(1)  # or its pool would fight the kernels' for the cores
        store = distributed.FileStore(f"/proc/self/fd/{store_fd}", size)  # type: ignore[attr-defined]
        backend = "nccl" if on_gpus else "gloo"
        distributed.init_process_group(backend, store=store, rank=rank, world_size=size)

    def add_up(self, rows: Any) -> None:
        tensor = torch.as_tensor(rows)
        if tensor.is_cuda:
            distributed.all_reduce(tensor)
            return
        # gloo's own sum takes an order that depends on a row's place in the batch.
        first, *others = self._gather(tensor)
        tensor.copy_(sum(others, first))

    def join_columns(self, rows: Any, widths: list[int]) -> Any:
        ours = torch.as_tensor(rows)[:, : widths[self.rank]]
        parts = self._gather(functional.pad(ours, (0, max(widths) - widths[self.rank])))
        return torch.cat([part[:, :width] for part, width in zip(parts, widths, strict=True)], 1)

    def minimum(self, value: int) -> int:
        return int(min(self._gather(torch.tensor([value], device=self._device))))

    def _gather(self, tensor: Tensor) -> list[Tensor]:
        parts = [tensor.new_empty(tensor.shape) for _ in range(self.size)]
        if tensor.numel():
            distributed.all_gather(parts, tensor.contiguous())
        return parts
