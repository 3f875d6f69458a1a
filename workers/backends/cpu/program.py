"""Runs a *program*, a table of recorded operations, on all threads in one native call.

Each operation is cut into tasks, which are numbered through the whole table. A thread takes the
next number, waits until all tasks of earlier operations are finished, and runs its task. How the
work is cut never changes a result, because no sum is split between tasks.

With AMX, a narrow model waits more for its activations to leave and enter the L2 cache than for
arithmetic. So in a step of many rows, consecutive operations that treat each row alone form a
*chain*, and a task takes some rows through all of them.
"""

from itertools import accumulate
from typing import Any, NamedTuple

import numba
import numpy as np
from numba import types
from numpy.typing import NDArray

from camshaft.protocol.signals import HEARTBEAT, INTERRUPTED
from camshaft.workers.backends.batch import Batch, Ints
from camshaft.workers.backends.cpu.codegen import amx
from camshaft.workers.backends.cpu.codegen.atomics import fetch_add
from camshaft.workers.backends.cpu.codegen.host import HAS_AMX, MULTIPLIES_BFLOAT16
from camshaft.workers.backends.cpu.codegen.kernel_cache import compile_entry
from camshaft.workers.backends.cpu.codegen.simd import Pointer, Record, floats, kernel
from camshaft.workers.backends.cpu.kernels import (
    amx_linear,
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
    THREAD_ARGUMENT_TYPES,
    Threads,
    divide_up,
    finish_task,
    is_interrupted,
    share,
    take_ticket,
    tapering_share,
    wait_until_finished,
)
from camshaft.workers.slots import SlotTables

_ROWS_PER_TASK = 8  # for the kinds that treat each row alone
_CHAIN_TASKS_PER_THREAD = 3
_CHAIN_ROWS = 128  # the least mean for a chain's tasks, each of which reads all its weights
_NEVER_INTERRUPTED = 2**62  # a step id that the core's signal never reaches


class StepArrays(NamedTuple):
    """The arrays of a `Batch` that the kernels read."""

    slots: Ints
    positions: Ints
    horizons: Ints
    segments: Ints
    output_rows: Ints
    request_starts: Ints
    states: Ints
    # How attention's queries are cut into tasks. Layers can differ in their queries per KV head,
    # so there is a list of bounds for each such number.
    query_bounds: Ints  # those lists, one after another
    split_starts: Ints  # where each list begins, and then the total length

    @classmethod
    def from_batch(cls, batch: Batch, queries_per_kv_head: list[int]) -> "StepArrays":
        splits = [batch.split_queries(n, attention.QUERIES_IN_TASK) for n in queries_per_kv_head]
        return cls(
            slots=batch.slots,
            positions=batch.positions,
            horizons=batch.horizons,
            segments=batch.segments,
            output_rows=batch.output_rows,
            request_starts=np.array(batch.request_starts, np.int32),
            states=batch.states,
            query_bounds=np.concatenate([np.empty(0, np.int32), *splits]),
            split_starts=np.array([0, *accumulate(map(len, splits))], np.int32),
        )


class Interpreter:
    """Runs programs. With `polls_interrupts`, it reads the core's signal between tasks."""

    def __init__(self, threads: Threads, tables: SlotTables, polls_interrupts: bool) -> None:
        self._threads = threads
        self._tables = tables
        self._polls_interrupts = polls_interrupts
        program = numba.from_dtype(OPERATION)[::1]
        column = types.int32[::1]
        table = types.int32[:, ::1]
        self._number_tasks = compile_entry(_number_tasks, program, *[types.int64] * 4, column)
        self._run_tasks = compile_entry(
            _run_tasks,
            *THREAD_ARGUMENT_TYPES,
            program,
            *[table if name == "states" else column for name in StepArrays._fields],
            *[table] * 2,  # tokens, blocks
            *[types.int64] * 2,  # signals, step_id
        )

    def run(self, program: NDArray[Any], batch: Batch, arrays: StepArrays) -> None:
        counts = len(arrays.slots), len(arrays.output_rows), len(arrays.request_starts) - 1
        tasks = self._number_tasks(program, *counts, self._threads.count, arrays.split_starts)
        tables = self._tables.tokens, self._tables.blocks
        signals = batch.interruptions.signals.ctypes.data
        step_id = batch.step_id if self._polls_interrupts else _NEVER_INTERRUPTED
        self._threads.run(self._run_tasks, tasks, program, *arrays, *tables, signals, step_id)


def _number_tasks(
    program: Record, rows: int, output_rows: int, requests: int, threads: int, split_starts: Ints
) -> int:
    """Write each operation's rows and tasks for this step into its header. Return the total."""
    total = 0
    chain_tasks = max(_CHAIN_TASKS_PER_THREAD * threads, 3 * rows // (4 * _CHAIN_ROWS))
    makes_chains = HAS_AMX and rows >= chain_tasks * _CHAIN_ROWS
    chain = 0  # its length so far
    for index, op in enumerate(program):
        tokens = output_rows if op.only_output_rows else rows
        op.rows = min(tokens * op.rows_per_token, op.max_rows)
        chain = chain + 1 if makes_chains and _can_chain(op) else 0
        op.chain = 0
        if chain:
            program[index + 1 - chain].chain = chain
            op.tasks = chain_tasks if chain == 1 else 0
        elif op.rows == 0:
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
            op.tasks = min(divide_up(op.rows, _ROWS_PER_TASK), 2 * threads)
        op.first_task = total
        total += op.tasks
    return total


@kernel
def _can_chain(op: Record) -> bool:
    if op.only_output_rows or op.rows_per_token > 1:
        return False
    if op.kind >= operation.LINEAR:
        return linear.can_chain(view(op, linear.LinearArguments))
    return op.kind in (operation.NORMALIZE, operation.ROUND, operation.STORE_KV)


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
    """Take tasks and run them until none is left. Every thread runs this loop."""
    scratch = floats(scratch_array.ctypes.data)
    index = 0
    ticket = take_ticket(counters)
    interrupt = (signals + 8 * INTERRUPTED, step_id)
    while ticket < tasks:
        while ticket >= program[index].first_task + program[index].tasks:
            index += 1
        op = program[index]
        task = ticket - op.first_task
        wait_until_finished(counters, op.first_task)

        if task == 0:
            fetch_add(signals + 8 * HEARTBEAT, 1)
        if is_interrupted(interrupt):
            pass  # with their work skipped, the remaining tasks drain in microseconds
        elif HAS_AMX and op.chain:
            first, end = tapering_share(divide_up(op.rows, amx.ROWS), op.tasks, task)
            rows = first * amx.ROWS, min(end * amx.ROWS, op.rows)
            for link in range(index, index + op.chain):
                _run_link(program[link], rows, slots, positions, blocks, scratch, interrupt)
        elif op.kind >= operation.LINEAR:
            product = view(op, linear.LinearArguments)
            _multiply(product, linear.find_task(product, task), scratch, interrupt)
        elif op.kind == operation.ATTEND:
            layer = view(op, attention.AttentionArguments)
            kv_head, first, end = attention.find_task(layer, task, query_bounds, split_starts)
            slot = slots[first // (layer.heads // layer.kv_heads)]
            attention.attend(layer, kv_head, first, end, horizons, blocks[slot], scratch)
        elif op.kind == operation.DELTA_RULE:
            rule = view(op, delta_rule.DeltaRuleArguments)
            # Go backwards: prompts come last in a step, and their tasks are the longest.
            request, head = divmod(op.tasks - 1 - task, rule.value_heads)
            first = int(request_starts[request])
            end = int(request_starts[request + 1])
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
                    pool = view(op, rowwise.PoolArguments)
                    last = output_rows[row]
                    rowwise.pool_rows(pool, row, last, positions[last] + 1)
                elif op.kind == operation.STORE_KV:
                    storing = view(op, kv_cache.StoreArguments)
                    kv_cache.rotate_and_store(storing, row, positions[row], blocks[slots[row]])
                else:
                    _transform_row(op, row, scratch)
        finish_task(counters)
        ticket = take_ticket(counters)
    if is_caller:
        wait_until_finished(counters, tasks)


@kernel
def _run_link(
    op: Record,
    rows: tuple[int, int],
    slots: Ints,
    positions: Ints,
    blocks: Ints,
    scratch: Pointer,
    interrupt: tuple[int, int],
) -> None:
    """Run one operation of a chain, on the rows within these bounds."""
    first, end = rows
    if op.kind >= operation.LINEAR and first < end:
        product = view(op, linear.LinearArguments)
        _multiply(product, linear.task_for_rows(product, first, end), scratch, interrupt)
        return
    for row in range(first, end):
        if is_interrupted(interrupt):
            return
        if op.kind == operation.STORE_KV:
            storing = view(op, kv_cache.StoreArguments)
            kv_cache.rotate_and_store(storing, row, positions[row], blocks[slots[row]])
        else:
            _transform_row(op, row, scratch)


@kernel
def _multiply(op: Record, task: linear.Task, scratch: Pointer, interrupt: tuple[int, int]) -> None:
    if HAS_AMX and linear.uses_amx(op.matrix, task.rows):
        amx_linear.run_task(op, task, scratch, interrupt)
    elif op.matrix.weight_format == QUANTIZED:
        quantized_linear.run_task(op, task, scratch, interrupt)
    else:
        linear.run_linear_task(op, task, scratch, interrupt)


@kernel
def _transform_row(op: Record, row: int, scratch: Pointer) -> None:
    """Run one row of an operation that needs none of the step's arrays."""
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
    else:  # MULTIPLY or MULTIPLY_BY_SIGMOID
        rowwise.multiply_row(op, row)


@kernel
def _round_row(op: Record, row: int, scratch: Pointer) -> None:
    """Convert a row of activations to the format that the next matrix multiplies."""
    if op.matrix.weight_format == QUANTIZED:
        quantized_linear.quantize_row(op, row, scratch)
    elif op.matrix.weight_format == INT16_PAIRS:
        rowwise.round_row_to_int16(op, row)
        if HAS_AMX and linear.uses_amx(op.matrix, op.rows):
            amx_linear.split_row(op, row)
    elif MULTIPLIES_BFLOAT16:
        rowwise.round_row_to_bfloat16(op, row)


@kernel
def _embed_row(op: Record, row: int, token: int, scratch: Pointer) -> None:
    embedding.embed_row(view(op, embedding.EmbedArguments), row, token, scratch)
