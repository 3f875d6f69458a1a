"""What this machine can do at best: read memory, and multiply float32 values, on all its cores."""

import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np

from camshaft.workers.backends.cpu.codegen.host import LANES
from camshaft.workers.backends.cpu.codegen.simd import floats, load, multiply_add, splat, sum_lanes
from camshaft.workers.memory import lazy_zeros

_CORES = len(os.sched_getaffinity(0))
_FLOATS_TO_READ = 256_002_048  # a gigabyte, which no cache holds
_TURNS = 10_000_000


@numba.njit(nogil=True)
def _read(values):
    """Four runs at once keep more reads in flight than one does."""
    start, quarter, total = floats(values.ctypes.data), len(values) // 64 * 16, splat(0)
    for index in range(0, quarter, 16):  # a cache line
        line = start + index
        first_half = load(line) + load(line + quarter)
        total = total + (first_half + (load(line + 2 * quarter) + load(line + 3 * quarter)))
    return sum_lanes(total)


@numba.njit(nogil=True)
def _multiply(seed):
    """Twelve sums that don't wait for each other, all in registers."""
    x = splat(seed)
    a, b, c, d, e, f = splat(0), splat(1), splat(2), splat(3), splat(4), splat(5)
    g, h, i, j, k, m = splat(6), splat(7), splat(8), splat(9), splat(10), splat(11)
    for _ in range(_TURNS):
        a, b, c = multiply_add(x, x, a), multiply_add(x, x, b), multiply_add(x, x, c)
        d, e, f = multiply_add(x, x, d), multiply_add(x, x, e), multiply_add(x, x, f)
        g, h, i = multiply_add(x, x, g), multiply_add(x, x, h), multiply_add(x, x, i)
        j, k, m = multiply_add(x, x, j), multiply_add(x, x, k), multiply_add(x, x, m)
    return sum_lanes(a + b + c + d + e + f + g + h + i + j + k + m)


def _best_seconds(work: Callable[..., float], arguments: list[object]) -> float:
    times = []
    with ThreadPoolExecutor(len(arguments)) as threads:
        for _ in range(12):
            start = time.perf_counter()
            list(threads.map(work, arguments))
            times.append(time.perf_counter() - start)
    return min(times)


def bytes_a_second() -> float:
    memory = lazy_zeros((_FLOATS_TO_READ,), np.float32, huge_pages=True)
    memory[:] = 1
    return memory.nbytes / _best_seconds(_read, np.array_split(memory, _CORES))


def flops_a_second() -> float:
    return _CORES * _TURNS * 12 * 2 * LANES / _best_seconds(_multiply, [0.001] * _CORES)
