"""The communicator of several ranks, over torch.distributed: NCCL on GPUs, and gloo on CPUs."""

import os
import struct
from typing import Any

import torch
from torch import Tensor, distributed
from torch.nn import functional

from camshaft.config import EngineConfig
from camshaft.protocol.steps import WorkerLinks
from camshaft.workers.ranks.communicator import Communicator
from camshaft.workers.ranks.gpu import open_gpu

_NUMBER = struct.Struct("q")


class DistributedCommunicator(Communicator):
    def __init__(self, links: WorkerLinks, config: EngineConfig) -> None:
        self.rank = rank = links.rank
        self.size = size = config.tensor_parallel_size
        self._pipes = links.pipes
        on_gpus = config.device == "cuda"
        # NCCL and gloo add in an order that depends on a row's position in the batch, which would
        # change the bits. Between two GPUs there is only one order.
        self._sums_in_order = not on_gpus or (config.batch_invariant and size > 2)
        self._device = torch.device("cuda", rank) if on_gpus else torch.device("cpu")
        # Both libraries would listen on an outside address, and so would a TCP rendezvous.
        os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
        if on_gpus:
            open_gpu(self._device)
        else:
            torch.set_num_threads(1)  # or its pool would fight the kernels' for the cores
        rendezvous = distributed.FileStore(f"/proc/self/fd/{links.rendezvous}", size)  # type: ignore[attr-defined]
        backend = "nccl" if on_gpus else "gloo"
        distributed.init_process_group(backend, store=rendezvous, rank=rank, world_size=size)

    def all_reduce(self, rows: Any) -> None:
        tensor = torch.as_tensor(rows)
        if self._sums_in_order:
            first, *others = self._gather(tensor)
            tensor.copy_(sum(others, first))
        else:
            distributed.all_reduce(tensor)

    def broadcast(self, value: int) -> int:
        """Broadcast through pipes, so rank 0 never waits. So short a message arrives whole."""
        if self.rank:
            [value] = _NUMBER.unpack(os.read(self._pipes[0], _NUMBER.size))
        else:
            for pipe in self._pipes:
                os.write(pipe, _NUMBER.pack(value))
        return value

    def all_gather_columns(self, rows: Any, widths: list[int]) -> Any:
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
