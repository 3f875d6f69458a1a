"""How fast this machine reads memory and multiplies, on all its cores."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import product

import numba
import numpy as np
from workloads import sized

from camshaft.workers.backends.cpu.codegen import (
    numba_glue,  # noqa: F401 (pointers can be added)
    tile,
)
from camshaft.workers.backends.cpu.codegen.host import STREAMS, TILE_ROWS, TILE_WIDTH
from camshaft.workers.backends.cpu.codegen.native import call_native
from camshaft.workers.backends.cpu.codegen.simd import floats, load, prefetch, splat, sum_lanes
from camshaft.workers.memory import lazy_zeros

_CORES = len(os.sched_getaffinity(0))
_FLOATS_TO_READ = sized(256_002_048, 256_000)  # a gigabyte, which no cache holds
_LINE_FLOATS = 16
_PAIRS = 128  # of inputs: a tile's operands fit in the L1 cache
_TILES = sized(200_000, 10)


@numba.njit(nogil=True)
def _read(values, streams, ahead):
    start, run, total = floats(values.ctypes.data), len(values) // (16 * streams) * 16, splat(0)
    for index in range(0, run, _LINE_FLOATS):
        lines = splat(0)
        for stream in range(streams):
            line = start + stream * run + index
            if ahead:
                prefetch(line + ahead)
            lines = lines + load(line)
        total = total + lines
    return sum_lanes(total)


class Reader:
    def __init__(self) -> None:
        self._memory = lazy_zeros((_FLOATS_TO_READ,), np.float32, huge_pages=True)
        self._memory[:] = 1

    def bytes_a_second(self, tries: int = 3) -> float:
        """The best of several ways. CPUs differ in the streams and the prefetch that they like."""
        parts, times = np.array_split(self._memory, _CORES), []
        with ThreadPoolExecutor(_CORES) as threads:
            for streams, ahead, _ in product((1, 2, 4, 8), (0, 256, 1024), range(tries)):
                start = time.perf_counter()
                list(threads.map(_read, parts, [streams] * _CORES, [ahead] * _CORES))
                times.append(time.perf_counter() - start)
        return self._memory.nbytes / min(times)


@numba.njit(nogil=True)
def _multiply(function, operands, products):
    start, plane = operands.ctypes.data, _PAIRS // STREAMS * TILE_WIDTH
    no_prefetch = start, 0, -1
    for _ in range(_TILES):
        factors = start, _PAIRS, start, plane
        call_native(function, TILE_ROWS, _PAIRS, *factors, products.ctypes.data, *no_prefetch, 0)


def int16_products_a_second() -> float:
    """The rate of the kernel for linear layers, when it never waits for memory. It uses no AMX."""
    function = tile.multiply_for("int16 pairs")

    def work(_: int) -> None:
        _multiply(function, *(lazy_zeros((_PAIRS * TILE_WIDTH,), np.float32) for _ in range(2)))

    with ThreadPoolExecutor(_CORES) as threads:
        start = time.perf_counter()
        list(threads.map(work, range(_CORES)))
        return _CORES * _TILES * TILE_ROWS * TILE_WIDTH * 2 * _PAIRS / (time.perf_counter() - start)


if __name__ == "__main__":
    print(f"{Reader().bytes_a_second() / 1e9:.1f} GB/s")
    products = max(int16_products_a_second() for _ in range(3))
    print(f"{products / 1e9:.0f} billion int16 products a second")
