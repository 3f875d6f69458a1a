"""How the CPU back end's steps scale with cores: measured on this machine's, and simulated beyond.

The simulation cuts a step for 16 or 64 threads, times each task alone on one core, and replays
those times. Cores take tickets and wait for stages as the real threads do, and every write to a
shared counter costs what it takes here to pass a cache line between two cores. It leaves memory
bandwidth out: each simulated core reads as fast as a lone real one.
"""

import argparse
import heapq
import statistics
import threading
import time

import numba
import numpy as np
from shapes import SHAPES
from step_cost import start_with_made_up_weights, time_step
from workloads import describe_machine, sized

from camshaft.system.machine import usable_cores
from camshaft.workers.backends.cpu import program
from camshaft.workers.backends.cpu.codegen.atomics import load_acquire, monotonic_ns, store_release
from camshaft.workers.backends.cpu.codegen.entries import flatten
from camshaft.workers.backends.cpu.codegen.native import call_native
from camshaft.workers.running.runner import Runner

# Enough layers that no cache holds them, and each kind of layer in its proportion
LAYERS = {"llama-8b": sized(4, 1), "gemma3-1b": sized(24, 1)}
CONTEXTS = sized((512, 16_000), (300,))
ROWS = {"decode": 1, "prompt": sized(256, 8)}
Task = tuple[float, int, int]  # its seconds, and the tasks before and up to the end of its stage


def start(name: str, threads: int) -> Runner:
    """Made-up int8 weights. The vocabulary shrinks with the layers, to keep the head's share."""
    shape = SHAPES[name]
    vocabulary = sized(shape["vocab_size"] * LAYERS[name] // shape["num_hidden_layers"], 256)
    shape = shape | {"num_hidden_layers": LAYERS[name], "vocab_size": vocabulary}
    runner = start_with_made_up_weights(
        shape, quantization="int8", num_threads=threads, max_model_len=16_384
    )
    pages = (max(CONTEXTS) // 16 + 32) * runner.ready.groups.count
    runner.backend.cache[:pages] = 0  # or they would all be one page of zeros, and cached
    return runner


@numba.njit(nogil=True)
def _pass_back_and_forth(address, turn, times):
    for count in range(turn, 2 * times, 2):
        while load_acquire(address) != count:
            pass
        store_release(address, count + 1)


def cache_line_seconds() -> float:
    memory, times = np.zeros(32, np.int64), sized(200_000, 20)
    _pass_back_and_forth(memory.ctypes.data, 0, 0)
    other = threading.Thread(target=_pass_back_and_forth, args=(memory.ctypes.data, 1, times))
    began = time.perf_counter()
    other.start()
    _pass_back_and_forth(memory.ctypes.data, 0, times)
    other.join()
    return (time.perf_counter() - began) / (2 * times)


@numba.njit
def _time_each(function, table, pool, scratch, seconds):
    """Compiled, because a call from Python takes as long as the shortest tasks."""
    for ticket in range(len(seconds)):
        began = monotonic_ns()
        call_native(function, table, ticket, pool, scratch)
        seconds[ticket] = 1e-9 * (monotonic_ns() - began)


def time_tasks(runner: Runner, threads: int, rows: int, context: int) -> list[Task]:
    pool = runner.backend._interpreter._threads
    counters = np.full(64, 1 << 40, np.int64)  # every stage seems finished, so no task waits
    tasks: list[Task] = []

    def run_alone(entry, job, count):
        words = flatten(job)
        seconds = np.zeros(count)
        memory = words.buffer_info()[0], counters.ctypes.data, pool._own.scratch
        _time_each(entry.address, *memory, seconds)
        if entry is program.run_task and not tasks:
            stages = job.program[["stage_start", "stage_end"]].repeat(job.program["tasks"])
            tasks.extend(zip(seconds, stages["stage_start"], stages["stage_end"], strict=True))

    real_count, pool.count, pool.run = pool.count, threads, run_alone
    time_step(runner, 1, rows, context, scores_all=False)
    pool.count = real_count
    del pool.run
    return tasks


def replay(tasks: list[Task], speeds: list[float], line_seconds: float) -> float:
    """Return the step's seconds."""
    free = [(0.0, speed) for speed in speeds]
    released = {0: 0.0}  # by the number of tasks up to a stage's end
    tickets_free = 0.0
    finishes: list[float] = []
    for number, (seconds, stage_start, stage_end) in enumerate(tasks, 1):
        now, speed = heapq.heappop(free)
        tickets_free = max(now, tickets_free) + line_seconds
        finishes.append(max(tickets_free, released[stage_start]) + seconds / speed)
        heapq.heappush(free, (finishes[-1] + line_seconds, speed))
        if number == stage_end:
            counted = 0.0
            for finish in sorted(finishes):
                counted = max(counted, finish) + line_seconds
            released[stage_end] = counted + 2 * line_seconds  # written, and then read
            finishes.clear()
    return released[len(tasks)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=LAYERS, default=list(LAYERS))
    line_seconds, cores = cache_line_seconds(), usable_cores()
    print(
        f"{describe_machine()}. A cache line passes between cores in {1e9 * line_seconds:.0f} ns."
    )
    print(f"| shape | context | step | speed-up on {cores} cores, measured ", end="")
    print("| useful time on 16, simulated | 64 | 8 and 8 at half speed |")
    for name in parser.parse_args().shapes:
        runner = start(name, threads=64)
        pool = runner.backend._interpreter._threads
        real = {count: type(pool)(count, len(pool._memory[0])) for count in (1, cores)}
        for context, (kind, rows) in ((c, r) for c in CONTEXTS for r in ROWS.items()):
            rounds = sized(5 if rows == 1 else 1, 1)
            times = {count: [] for count in real}
            for count in list(real) * rounds:
                runner.backend._interpreter._threads = runner.backend._sampler._threads = real[
                    count
                ]
                times[count].append(time_step(runner, 1, rows, context, scores_all=False))
            figures = [f"{statistics.median(times[1]) / statistics.median(times[cores]):.2f}"]
            timed = {}
            for speeds in ([1.0] * 16, [1.0] * 64, [1.0, 0.5] * 8):
                if len(speeds) not in timed:
                    runs = [time_tasks(runner, len(speeds), rows, context) for _ in range(rounds)]
                    timed[len(speeds)] = [
                        sorted(each)[rounds // 2] for each in zip(*runs, strict=True)
                    ]
                tasks = timed[len(speeds)]
                busy = sum(task[0] for task in tasks) / sum(speeds)
                figures.append(f"{busy / replay(tasks, speeds, line_seconds):.0%}")
            print(f"| {name} | {context:,} | {kind} | {' | '.join(figures)} |", flush=True)


if __name__ == "__main__":
    main()
