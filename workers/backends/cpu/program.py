"""Runs a table of recorded operations on all threads, without returning to Python between them.

Each operation is cut into tasks, numbered through the whole table. A thread takes the next number,
waits until all tasks of earlier operations are finished, and runs it. How the work is cut never
changes a result, because no sum is split between tasks.
"""

from itertools import accumulate
from typing import Any, NamedTuple

import numba
import numpy as np
from numba import types
from numpy.typing import NDArray

from camshaft.protocol.signals import HEARTBEAT, INTERRUPTED
from camshaft.workers.backends.batch import Batch, Ints
from camshaft.workers.backends.cpu.codegen.atomics import fetch_add
from camshaft.workers.backends.cpu.codegen.host import MULTIPLIES_BFLOAT16
from camshaft.workers.backends.cpu.codegen.kernel_cache import compile_entry
from camshaft.workers.backends.cpu.codegen.simd import (
    Pointer,
    Record,
    floats,
    kernel,
)
from camshaft.workers.backends.cpu.kernels import (
    attention,
    delta_rule,
    embedding,
    experts,
    kv_cache,
    linear,
    operation,
    quantized_linear,
    rowwise,
)
from camshaft.workers.backends.cpu.kernels.operation import INT16_PAIRS, OPERATION, QUANTIZED, view
from camshaft.workers.backends.cpu.kernels.threads import (
    JOB_TYPES,
    Threads,
    divide_up,
    finish_task,
    is_interrupted,
    share,
    take_ticket,
    wait_until_finished,
)
from camshaft.workers.slots import SlotTables

_ROWS_IN_SMALL_TASK = 8
_NEVER_INTERRUPTED = 2**62  # as a step's id


class StepArrays(NamedTuple):
    """A batch, as the kernels read it."""

    slots: Ints
    positions: Ints
    horizons: Ints
    segments: Ints
    output_rows: Ints
    request_starts: Ints
    states: Ints
    # Attention's tasks, for each number of queries to a KV head that the model has, in one array
    query_bounds: Ints
    split_starts: Ints

    @classmethod
    def of(cls, batch: Batch, query_groups: list[int]) -> "StepArrays":
        splits = [batch.split_queries(group, attention.QUERIES_IN_TASK) for group in query_groups]
        return cls(
            *(batch.slots, batch.positions, batch.horizons, batch.segments, batch.output_rows),
            np.array(batch.request_starts, np.int32),
            batch.states,
            np.concatenate([np.empty(0, np.int32), *splits]),
            np.array([0, *accumulate(map(len, splits))], np.int32),
        )


class Executor:
    """With `stops_by_itself`, the kernels read the core's signal between tasks."""

    def __init__(self, threads: Threads, tables: SlotTables, stops_by_itself: bool) -> None:
        self._threads, self._tables, self._stops_by_itself = threads, tables, stops_by_itself
        program, number = numba.from_dtype(OPERATION)[::1], types.int64
        column, table = types.int32[::1], types.int32[:, ::1]
        arrays = *[column] * 6, table, column, column
        self._number_tasks = compile_entry(_number_tasks, program, *[number] * 4, column)
        self._run_tasks = compile_entry(
            _run_tasks, *JOB_TYPES, program, *arrays, table, table, number, number
        )

    def run(self, program: NDArray[Any], batch: Batch, arrays: StepArrays) -> None:
        counts = len(arrays.slots), len(arrays.output_rows), len(arrays.request_starts) - 1
        tasks = self._number_tasks(program, *counts, self._threads.count, arrays.split_starts)
        tables = self._tables.tokens, self._tables.blocks
        step_id = batch.step_id if self._stops_by_itself else _NEVER_INTERRUPTED
        interrupt = batch.interruptions.signals.ctypes.data, step_id
        self._threads.run(self._run_tasks, tasks, program, *arrays, *tables, *interrupt)


def _number_tasks(
    program: Record, rows: int, output_rows: int, requests: int, threads: int, split_starts: Ints
) -> int:
    total = 0
    for op in program:
        op.rows = min(
            (output_rows if op.only_output_rows else rows) * op.rows_per_token, op.max_rows
        )
        if op.rows == 0:
            op.tasks = 0
        elif op.kind >= operation.LINEAR:
            op.tasks = linear.count_linear_tasks(view(op, linear.LinearArguments), threads)
        elif op.kind == operation.ATTEND:
            op.tasks = attention.count_tasks(view(op, attention.AttentionArguments), split_starts)
        elif op.kind == operation.DELTA_RULE:
            op.tasks = requests * view(op, delta_rule.DeltaRuleArguments).value_heads
        elif op.kind == operation.SORT_BY_EXPERT:
            op.tasks = 1
        else:
            op.tasks = min(divide_up(op.rows, _ROWS_IN_SMALL_TASK), 2 * threads)
        op.first_task = total
        total += op.tasks
    return total


def _run_tasks(
    scratch_array: Record,
    counters: Record,
    tasks: int,
    is_caller: bool,
    program: Record,
    slots: Ints,
    positions: Ints,
    horizons: Ints,
    segments: Ints,
    output_rows: Ints,
    request_starts: Ints,
    states: Ints,
    query_bounds: Ints,
    split_starts: Ints,
    tokens: Ints,
    blocks: Ints,
    signals: int,
    step_id: int,
) -> None:
    scratch, index = floats(scratch_array.ctypes.data), 0
    ticket, interrupt = take_ticket(counters), (signals + 8 * INTERRUPTED, step_id)
    while ticket < tasks:
        while ticket >= program[index].first_task + program[index].tasks:
            index += 1
        op = program[index]
        task = ticket - op.first_task
        wait_until_finished(counters, op.first_task)

        if task == 0:
            fetch_add(signals + 8 * HEARTBEAT, 1)
        if is_interrupted(interrupt):
            pass  # interrupted: skip the work, and the remaining tasks drain in microseconds
        elif op.kind >= operation.LINEAR:
            _multiply(view(op, linear.LinearArguments), task, scratch, interrupt)
        elif op.kind == operation.ATTEND:
            layer = view(op, attention.AttentionArguments)
            kv_head, first, end = attention.find_task(layer, task, query_bounds, split_starts)
            slot = slots[first // (layer.heads // layer.kv_heads)]
            attention.attend(layer, kv_head, first, end, horizons, blocks[slot], scratch)
        elif op.kind == operation.DELTA_RULE:
            rule = view(op, delta_rule.DeltaRuleArguments)
            # Go backwards: prompts come last in a step, and their tasks are the longest.
            request, head = divmod(op.tasks - 1 - task, rule.value_heads)
            first, end = int(request_starts[request]), int(request_starts[request + 1])
            delta_rule.run_head(rule, head, first, end, int(positions[first]), states, scratch)
        elif op.kind == operation.SORT_BY_EXPERT:
            experts.sort_rows(view(op, experts.ExpertArguments), scratch)
        else:
            first, end = share(op.rows, op.tasks, task)
            for row in range(first, end):
                if op.kind == operation.KEEP_ROWS:
                    rowwise.copy_row(op, row, output_rows[row])
                elif op.kind == operation.ANGLES:
                    rowwise.write_angles(view(op, rowwise.AngleArguments), row, positions[row])
                elif op.kind == operation.EMBED:
                    _embed_row(op, row, tokens[slots[row], positions[row]], scratch)
                elif op.kind == operation.EMBED_POSITIONS:
                    _embed_row(op, row, positions[row], scratch)
                elif op.kind == operation.EMBED_SEGMENTS:
                    _embed_row(op, row, segments[row], scratch)
                elif op.kind == operation.POOL_SUM or op.kind == operation.POOL_MAX:
                    rowwise.pool_rows(
                        view(op, rowwise.PoolArguments),
                        row,
                        output_rows[row],
                        positions[output_rows[row]] + 1,
                    )
                elif op.kind == operation.STORE_KV:
                    kv_cache.rotate_and_store(
                        view(op, kv_cache.StoreArguments), row, positions[row], blocks[slots[row]]
                    )
                else:
                    _transform_row(op, row, scratch)
        finish_task(counters)
        ticket = take_ticket(counters)
    if is_caller:
        wait_until_finished(counters, tasks)


@kernel
def _multiply(op: Record, task: int, scratch: Pointer, interrupt: tuple[int, int]) -> None:
    if op.matrix.weight_format == QUANTIZED:
        quantized_linear.run_task(op, linear.find_task(op, task), scratch, interrupt)
    else:
        linear.run_linear_task(op, linear.find_task(op, task), scratch, interrupt)


@kernel
def _transform_row(op: Record, row: int, scratch: Pointer) -> None:
    """The operations that needn't know whose row it is."""
    if op.kind == operation.NORMALIZE:
        rowwise.normalize_row(view(op, rowwise.NormArguments), row)
    elif op.kind == operation.ROUND:
        _round_row(view(op, linear.RoundArguments), row, scratch)
    elif op.kind == operation.GATE:
        linear.gate_row(view(op, linear.GateArguments), row)
    elif op.kind == operation.ADD:
        rowwise.add_row(view(op, rowwise.ScaleArguments), row)
    elif op.kind == operation.SCALE:
        rowwise.scale_row(view(op, rowwise.ScaleArguments), row)
    elif op.kind == operation.COPY:
        rowwise.copy_row(op, row, row)
    elif op.kind == operation.ROUTE:
        experts.route_row(view(op, experts.RouteArguments), row)
    elif op.kind == operation.SCATTER:
        experts.scatter_row(view(op, experts.ExpertArguments), row)
    elif op.kind == operation.COMBINE:
        experts.combine_row(view(op, experts.ExpertArguments), row)
    else:
        rowwise.multiply_row(op, row)


@kernel
def _round_row(op: Record, row: int, scratch: Pointer) -> None:
    """Activations take the form that the next matrix multiplies."""
    if op.matrix.weight_format == QUANTIZED:
        quantized_linear.quantize_row(op, row, scratch)
    elif op.matrix.weight_format == INT16_PAIRS:
        rowwise.round_row_to_int16(op, row)
    elif MULTIPLIES_BFLOAT16:
        rowwise.round_row_to_bfloat16(op, row)


@kernel
def _embed_row(op: Record, row: int, token: int, scratch: Pointer) -> None:
    embedding.embed_row(view(op, embedding.EmbedArguments), row, token, scratch)
