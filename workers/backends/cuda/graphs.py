"""CUDA graphs for steps in which every request decodes, one for each bucket of batch sizes."""

from bisect import bisect_left
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

_LARGEST = 512


class Graphs:
    def __init__(
        self, most_rows: int, make: Callable[[int], tuple[Tensor, Callable[[], Tensor]]]
    ) -> None:
        """Capture every bucket. `make` gives its input, and a function that runs the model."""
        most = min(most_rows, _LARGEST)
        sizes = [1, 2, 4, 8, *range(16, _LARGEST, 16)]
        self.buckets = [size for size in sizes if size < most]
        if most:
            self.buckets.append(most)
        # By bucket: the static input, into which each step's is copied, and a function to run.
        self._graphs: dict[int, tuple[Tensor, Callable[[], Tensor]]] = {}
        pool = None
        for rows in reversed(self.buckets):  # so that the others reuse the largest one's memory
            columns, forward = make(rows)
            if not columns.is_cuda:  # the interpreter has no graphs, but still tests the padding
                self._graphs[rows] = columns, forward
                continue
            forward()  # compiles kernels and sets up cuBLAS and NCCL, which a capture can't
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, pool=pool):
                hidden = forward()
            pool = graph.pool()
            self._graphs[rows] = columns, partial(_replay, graph, hidden, forward)

    def bucket_for(self, rows: int) -> int | None:
        index = bisect_left(self.buckets, rows)
        return self.buckets[index] if index < len(self.buckets) else None

    def run(self, bucket: int, columns: Tensor) -> Tensor:
        static_input, replay = self._graphs[bucket]
        static_input.copy_(columns)
        return replay()


def _replay(graph: torch.cuda.CUDAGraph, hidden: Tensor, forward: object) -> Tensor:
    """Replay the graph. `forward` is held only to keep the graph's input tensors alive."""
    graph.replay()
    return hidden
