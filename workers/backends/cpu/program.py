"""Runs a *program*, a table of recorded operations, on all threads in one native call.

Each operation is cut into tasks, which are numbered through the whole table. A thread takes the
next number, waits until the tasks of earlier *stages* are finished, and calls the operation's
kernel. A stage is usually one operation. How the work is cut never changes a result.

Consecutive operations that treat each row alone form a *chain*: a task takes some rows through all
of them, with no waiting in between. With AMX, a narrow model waits more for its activations to
leave and enter the L2 cache than for arithmetic. So in a step of many rows, matrices join chains.
"""

from typing import Annotated, NamedTuple

import numpy as np

from camshaft.protocol.signals import HEARTBEAT, INTERRUPTED
from camshaft.workers.backends.batch import Batch
from camshaft.workers.backends.cpu.codegen import amx
from camshaft.workers.backends.cpu.codegen.atomics import fetch_add
from camshaft.workers.backends.cpu.codegen.entries import Array, Entry, flatten
from camshaft.workers.backends.cpu.codegen.host import HAS_AMX
from camshaft.workers.backends.cpu.codegen.jit import Record, kernel
from camshaft.workers.backends.cpu.codegen.native import call_native
from camshaft.workers.backends.cpu.codegen.simd import as_int32, floats
from camshaft.workers.backends.cpu.kernels import (
    attention,
    attention_plan,
    delta_rule,
    kv_cache,
    linear,
    low_rank,
    operation,
    quantized_linear,
)
from camshaft.workers.backends.cpu.kernels.operation import (
    OPERATION,
    StepArrays,
    operation_at,
    view,
)
from camshaft.workers.backends.cpu.kernels.threads import (
    TASKS_PER_THREAD,
    Threads,
    are_finished,
    divide_up,
    finish_task,
    is_interrupted,
    share,
    tapering_share,
    wait_for_tasks,
)
from camshaft.workers.backends.cpu.table import address
from camshaft.workers.slots import SlotTables

_ROWS_PER_TASK = 4  # for the kinds that treat each row alone
_CHAIN_TASKS_PER_THREAD = 3
_CHAIN_ROWS = 128  # the least mean for the tasks of a chain with matrices: each reads all weights
_NEVER_INTERRUPTED = 2**62  # a step id that the core's signal never reaches
_OPERATION_BYTES = OPERATION.itemsize


class Job(NamedTuple):
    program: Annotated[Array, OPERATION, 1]
    task_ends: Annotated[Array, np.int32, 1]  # for each operation
    step: int  # the address of the flattened `StepArrays`, which the kernels are given
    signals: int
    step_id: int


class Interpreter:
    """Runs programs. With `polls_interrupts`, it reads the core's signal between tasks."""

    def __init__(self, threads: Threads, tables: SlotTables, polls_interrupts: bool) -> None:
        self._threads = threads
        self._tables = tables
        self._polls_interrupts = polls_interrupts

    def run(self, program: Array, batch: Batch) -> None:
        if len(program):
            job = self.prepare(program, batch)
            self._threads.run(run_task, job, int(job.task_ends[-1]))

    def prepare(self, program: Array, batch: Batch) -> Job:
        """Cut the program into tasks for this batch. The job is valid until the next call."""
        signals = batch.interruptions.signals.ctypes.data
        step_id = batch.step_id if self._polls_interrupts else _NEVER_INTERRUPTED
        self._adapters = self._adapter_rows = None
        if batch.adapters:
            tables = [address(each and each.entries) for each in batch.adapters]
            requests = [n if table else low_rank.NO_ADAPTER for n, table in enumerate(tables)]
            self._adapters = np.array(tables, np.int64)
            self._adapter_rows = np.array(requests, np.int32).repeat(np.diff(batch.request_starts))
        self._step = StepArrays(
            slots=batch.slots,
            positions=batch.positions,
            horizons=batch.horizons,
            segments=batch.segments,
            output_rows=batch.output_rows,
            request_starts=np.array(batch.request_starts, np.int32),
            states=batch.states,
            tokens=self._tables.tokens,
            blocks=self._tables.blocks,
            coordinates=address(batch.coordinates),
            given_rows=address(batch.given_rows),
            given=address(batch.given),
            given_stride=0 if batch.given is None else batch.given.strides[0] // 4,
            adapters=address(self._adapters),
            adapter_rows=address(self._adapter_rows),
            interrupt_signal=signals + 8 * INTERRUPTED,
            id=step_id,
        )
        self._words = flatten(self._step)
        step = self._words.buffer_info()[0]
        task_ends = np.empty(len(program), np.int32)
        lists = program.ctypes.data, task_ends.ctypes.data, len(program)
        _number_tasks.call_flattened(step, *lists, self._threads.count)
        return Job(program, task_ends, step, signals, step_id)


@Entry
def _number_tasks(step: StepArrays, program: int, task_ends: int, count: int, threads: int) -> None:
    """Write each operation's rows and tasks for this step into its header."""
    rows = len(step.slots)
    long_chain_tasks = max(_CHAIN_TASKS_PER_THREAD * threads, 3 * rows // (4 * _CHAIN_ROWS))
    chains_matrices = HAS_AMX and rows >= long_chain_tasks * _CHAIN_ROWS
    head = operation_at(program)  # of the current chain
    total = 0
    is_in_chain = False
    for index in range(count):
        op = operation_at(program + index * _OPERATION_BYTES)
        tokens = len(step.output_rows) if op.only_output_rows else rows
        op.rows = min(tokens * op.rows_per_token, op.max_rows)
        op.chain = op.pieces = 1
        op.tasks = 0
        is_long = chains_matrices and not op.only_output_rows and op.rows_per_token == 1
        can_chain = op.kind < operation.KEEP_ROWS
        if is_long and op.kind >= operation.LINEAR:
            can_chain = linear.can_chain(view(op, linear.LinearArguments))
        has_same_rows = op.only_output_rows == head.only_output_rows and op.rows == head.rows
        if can_chain and is_in_chain and has_same_rows and op.rows_per_token == head.rows_per_token:
            head.chain += 1
        else:
            head = op
            op.is_in_tiles = can_chain and is_long
            op.pieces = _count_pieces(op, threads)
            op.tasks = long_chain_tasks if op.is_in_tiles else _count_tasks(op, step, threads)
        is_in_chain = can_chain and op.pieces == 1
        op.first_task = op.stage_start = total
        total += op.tasks
        as_int32(floats(task_ends))[index] = op.stage_end = total

    # An operation that needs nothing of the one before shares its stage.
    for index in range(1, count):
        op = operation_at(program + index * _OPERATION_BYTES)
        if op.joins_stage and not chains_matrices:
            op.stage_start = operation_at(program + (index - 1) * _OPERATION_BYTES).stage_start
    for index in range(count - 1, 0, -1):
        op = operation_at(program + index * _OPERATION_BYTES)
        if op.joins_stage and not chains_matrices:
            operation_at(program + (index - 1) * _OPERATION_BYTES).stage_end = op.stage_end


@kernel
def _count_pieces(op: Record, threads: int) -> int:
    """With more threads than rows, the slower row-wise operations are cut by columns too."""
    most = 1
    if op.kind == operation.STORE_KV:
        most = kv_cache.count_heads(view(op, kv_cache.StoreArguments))
    elif op.kind == operation.ROUND:
        most = quantized_linear.most_pieces(view(op, linear.RoundArguments))
    return int(max(min(threads // max(op.rows, 1), most), 1))


@kernel
def _count_tasks(op: Record, step: StepArrays, threads: int) -> int:
    if op.rows == 0 or op.pieces > 1:
        return int(op.rows * op.pieces)
    if op.kind >= operation.LINEAR:
        return linear.count_linear_tasks(view(op, linear.LinearArguments), threads)
    if op.kind == operation.ATTEND or op.kind == operation.MERGE_SEGMENTS:
        layer = view(op, attention.AttentionArguments)
        if op.kind == operation.MERGE_SEGMENTS:
            queries = attention_plan.count_items(layer.plan.merges) * layer.kv_heads
            return int(min(queries, 2 * threads))
        if layer.is_first_with_plan:
            attention_plan.write_plan(layer, step, threads)
        return int(attention_plan.count_items(layer.plan.items))
    if op.kind == operation.DELTA_RULE:
        requests = len(step.request_starts) - 1
        return int(requests * view(op, delta_rule.DeltaRuleArguments).value_heads)
    if op.kind == operation.SHRINK:
        return low_rank.count_tasks(op.rows, threads)
    if op.kind == operation.SORT_BY_EXPERT:
        return 1
    return min(divide_up(op.rows, _ROWS_PER_TASK), TASKS_PER_THREAD * threads)


@Entry
def run_task(job: Job, ticket: int, pool: int, scratch: int) -> None:
    index = 0
    high = len(job.task_ends) - 1
    while index < high:
        middle = (index + high) >> 1
        if job.task_ends[middle] <= ticket:
            index = middle + 1
        else:
            high = middle
    op = job.program[index]
    task = ticket - op.first_task
    if (
        op.kind >= operation.LINEAR
        and not op.is_in_tiles
        and not are_finished(pool, op.stage_start)
    ):
        linear.prefetch_while_waiting(view(op, linear.LinearArguments), task, pool)
    wait_for_tasks(pool, op.stage_start)
    if task == 0:
        fetch_add(job.signals + 8 * HEARTBEAT, 1)

    first, end = share(op.rows, op.tasks // op.pieces, task // op.pieces)
    if HAS_AMX and op.is_in_tiles:
        first, end = tapering_share(divide_up(op.rows, amx.ROWS), op.tasks, task)
        first, end = first * amx.ROWS, min(end * amx.ROWS, op.rows)
        task = linear.ALL_PANELS
    for link in range(index, index + op.chain):
        # With their work skipped, the remaining tasks drain in microseconds.
        if not is_interrupted((job.signals + 8 * INTERRUPTED, job.step_id)):
            linked = job.program.ctypes.data + link * _OPERATION_BYTES
            call_native(job.program[link].kernel, job.step, linked, task, first, end, scratch)
    finish_task(pool, op.stage_end)
