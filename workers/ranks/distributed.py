"""The communicator of several ranks, over torch.distributed: NCCL on GPUs, and gloo on CPUs."""

import logging
import os
import struct
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor, distributed
from torch.nn import functional

from camshaft.config import EngineConfig
from camshaft.errors import ConfigError
from camshaft.protocol.links import WorkerLinks
from camshaft.workers.ranks.communicator import Communicator
from camshaft.workers.ranks.gpu import open_gpu

logger = logging.getLogger(__name__)

CHECK_SECONDS = 120.0  # NCCL connects at first use, which can take a minute among eight GPUs
_CHECKED_LENGTHS = 4096, 1 << 20  # NCCL sends small and large messages in different ways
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
        self._check_in_time()

    def _check_in_time(self) -> None:
        """Check the collectives on another thread, since between GPUs they can hang for ever."""
        advice = " NCCL_P2P_DISABLE=1 often helps." if self._device.type == "cuda" else ""
        checking = ThreadPoolExecutor(1)
        try:
            checking.submit(self._check).result(CHECK_SECONDS)
        except TimeoutError:
            raise ConfigError(
                f"Rank {self.rank} got no answer from the others in {CHECK_SECONDS:g} s.{advice}"
            ) from None
        except (ValueError, RuntimeError) as error:
            cause = str(error).partition("\n")[0].rstrip(".")
            raise ConfigError(f"The ranks can't exchange data: {cause}.{advice}") from None
        checking.shutdown()

    def _check(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.set_device(self._device)  # each thread has its own
        for length in _CHECKED_LENGTHS:
            pattern = (torch.arange(length, device=self._device) % 1009).float()
            parts = self._gather(pattern + self.rank)
            if not all(torch.equal(part, pattern + rank) for rank, part in enumerate(parts)):
                raise ValueError("all-gather gives wrong values")
            self.all_reduce(sums := pattern + self.rank)
            if self.maximum(not torch.equal(sums, self.size * pattern + sum(range(self.size)))):
                logger.warning("All-reduce gives wrong sums. All-gather, which is slower, will do.")
                self._sums_in_order = True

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
        return int(min(self._gather(torch.tensor([int(value)], device=self._device))))

    def _gather(self, tensor: Tensor) -> list[Tensor]:
        parts = [tensor.new_empty(tensor.shape) for _ in range(self.size)]
        if tensor.numel():
            distributed.all_gather(parts, tensor.contiguous())
        return parts
