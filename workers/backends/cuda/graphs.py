"""CUDA graphs of the model, one for each bucket of numbers of rows."""

from bisect import bisect_left
from collections.abc import Callable, Iterable
from functools import partial

import torch
from torch import Tensor

from camshaft.workers.backends.cuda.transfers import Arrays, Tensors, overwrite, upload

_LARGEST = 512


def choose_buckets(most_rows: int) -> list[int]:
    most = min(most_rows, _LARGEST)
    return [*(size for size in (1, 2, 4, 8, *range(16, _LARGEST, 16)) if size < most), most]


class Graphs:
    """`lay_out` gives a bucket's inputs for a step without rows, and `forward` runs the model."""

    def __init__(
        self,
        buckets: Iterable[int],
        lay_out: Callable[[int], Arrays],
        forward: Callable[[Tensors], Tensor],
        device: torch.device,
    ) -> None:
        self.buckets = sorted(buckets)
        # By bucket: the buffer that holds its inputs, and a function that runs it.
        self._graphs: dict[int, tuple[Tensor, Callable[[], Tensor]]] = {}
        pool = None
        for rows in reversed(self.buckets):  # so that the others reuse the largest one's memory
            buffer, [inputs] = upload([lay_out(rows)], device)
            if device.type != "cuda":  # the interpreter has no graphs, but still tests the padding
                self._graphs[rows] = buffer, partial(forward, inputs)
                continue
            forward(inputs)  # lets cuBLAS and NCCL set themselves up, which a capture can't
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, pool=pool):
                hidden = forward(inputs)
            pool = graph.pool()
            self._graphs[rows] = buffer, partial(_replay, graph, hidden)

    def bucket_for(self, rows: int) -> int | None:
        index = bisect_left(self.buckets, rows)
        return self.buckets[index] if index < len(self.buckets) else None

    def run(self, bucket: int, inputs: Arrays) -> Tensor:
        """The result is valid until the next graph runs, since all share their memory."""
        buffer, replay = self._graphs[bucket]
        overwrite(buffer, [inputs])
        return replay()


def _replay(graph: torch.cuda.CUDAGraph, hidden: Tensor) -> Tensor:
    graph.replay()
    return hidden
