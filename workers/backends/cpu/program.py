"""Runs a table of recorded operations on all threads, without returning to Python between them.

Each operation is cut into tasks, numbered through the whole table. A thread takes the next number,
waits until all tasks of earlier operations are finished, and runs it. How the work is cut never
changes a result, because no sum is split between tasks.
"""

from typing import Any

import numba
from numba import types
from numpy.typing import NDArray

from camshaft.protocol.signals import HEARTBEAT, INTERRUPTED
from camshaft.workers.backends.cpu.codegen.host import MULTIPLIES_BFLOAT16
from camshaft.workers.backends.cpu.codegen.kernel_cache import compile_entry
from camshaft.workers.backends.cpu.codegen.simd import (
    Pointer,
    Record,
    fetch_add,
    floats,
    kernel,
    load_acquire,
)
from camshaft.workers.backends.cpu.kernels import (
    attention,
    kv_cache,
    linear,
    quantized_linear,
    rowwise,
)
from camshaft.workers.backends.cpu.kernels.operation import (
    ADD,
    ANGLES,
    ATTEND,
    EMBED,
    EMBED_POSITIONS,
    GATE,
    INT16_PAIRS,
    KEEP_ROWS,
    LINEAR,
    NORMALIZE,
    OPERATION,
    QUANTIZED,
    ROUND,
)
from camshaft.workers.backends.cpu.kernels.threads import (
    JOB_TYPES,
    Threads,
    divide_up,
    finish_task,
    share,
    take_ticket,
    wait_until_finished,
)
from camshaft.workers.backends.interface import Batch, Ints
from camshaft.workers.slots import SlotTables

_ROWS_IN_SMALL_TASK = 8


class Executor:
    def __init__(self, threads: Threads, tables: SlotTables) -> None:
        self._threads, self._tables = threads, tables
        program, number = numba.from_dtype(OPERATION)[::1], types.int64
        column, table = types.int32[::1], types.int32[:, ::1]
        self._number_tasks = compile_entry(_number_tasks, program, number, number, number, number)
        self._run_tasks = compile_entry(
            _run_tasks,
            *JOB_TYPES,
            program,
            column,
            column,
            column,
            column,
            table,
            table,
            number,
            number,
        )

    def run(self, program: NDArray[Any], batch: Batch, query_bounds: Ints) -> None:
        tasks = self._number_tasks(
            program,
            len(batch.slots),
            len(batch.output_rows),
            len(query_bounds) - 1,
            self._threads.count,
        )
        columns = batch.slots, batch.positions, batch.output_rows, query_bounds
        tables = self._tables.tokens, self._tables.blocks
        interrupt = batch.signals.ctypes.data, batch.step_id
        self._threads.run(self._run_tasks, tasks, program, *columns, *tables, *interrupt)


def _number_tasks(
    program: Record, rows: int, output_rows: int, query_blocks: int, threads: int
) -> int:
    total = 0
    for op in program:
        op.rows = min(output_rows if op.only_output_rows else rows, op.max_rows)
        if op.rows == 0:
            op.tasks = 0
        elif op.kind >= LINEAR:
            op.tasks = linear.count_linear_tasks(op, threads)
        elif op.kind == ATTEND:
            op.tasks = query_blocks * op.kv_heads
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
    output_rows: Ints,
    query_bounds: Ints,
    tokens: Ints,
    blocks: Ints,
    signals: int,
    step_id: int,
) -> None:
    scratch, index = floats(scratch_array.ctypes.data), 0
    ticket = take_ticket(counters)
    while ticket < tasks:
        while ticket >= program[index].first_task + program[index].tasks:
            index += 1
        op = program[index]
        task = ticket - op.first_task
        wait_until_finished(counters, op.first_task)

        if task == 0:
            fetch_add(signals + 8 * HEARTBEAT, 1)
        if load_acquire(signals + 8 * INTERRUPTED) >= step_id:
            pass  # interrupted: skip the work, and the remaining tasks drain in microseconds
        elif op.kind >= LINEAR and op.weight_format == QUANTIZED:
            quantized_linear.run_task(op, task, scratch)
        elif op.kind >= LINEAR:
            linear.run_linear_task(op, task, scratch)
        elif op.kind == ATTEND:
            # Backwards, so that a prompt's longest tasks aren't left for last.
            kv_head, block = divmod(op.tasks - 1 - task, len(query_bounds) - 1)
            first, end = int(query_bounds[block]), int(query_bounds[block + 1])
            row = first // (op.heads // op.kv_heads)
            attention.attend(op, kv_head, first, end, positions[row], blocks[slots[row]], scratch)
        else:
            first, end = share(op.rows, op.tasks, task)
            for row in range(first, end):
                if op.kind == NORMALIZE:
                    rowwise.normalize_row(op, row)
                elif op.kind == ROUND:
                    _round_row(op, row, scratch)
                elif op.kind == GATE:
                    linear.gate_row(op, row)
                elif op.kind == ADD:
                    rowwise.add_row(op, row)
                elif op.kind == KEEP_ROWS:
                    rowwise.copy_row(op, row, output_rows[row])
                elif op.kind == ANGLES:
                    rowwise.write_angles(op, row, positions[row])
                elif op.kind in (EMBED, EMBED_POSITIONS):
                    token = tokens[slots[row], positions[row]]
                    _embed_row(op, row, token if op.kind == EMBED else positions[row], scratch)
                else:
                    kv_cache.rotate_and_store(op, row, positions[row], blocks[slots[row]])
        finish_task(counters)
        ticket = take_ticket(counters)
    if is_caller:
        wait_until_finished(counters, tasks)


@kernel
def _round_row(op: Record, row: int, scratch: Pointer) -> None:
    """Activations take the form that the next matrix multiplies."""
    if op.weight_format == QUANTIZED:
        quantized_linear.quantize_row(op, row, scratch)
    elif op.weight_format == INT16_PAIRS:
        rowwise.round_row_to_int16(op, row)
    elif MULTIPLIES_BFLOAT16:
        rowwise.round_row_to_bfloat16(op, row)


@kernel
def _embed_row(op: Record, row: int, token: int, scratch: Pointer) -> None:
    target = floats(op.target) + row * op.target_stride
    is_held = op.first_token <= token < op.end_token  # by this rank
    if is_held and op.weight_format == QUANTIZED:
        quantized_linear.read_output(op, token - op.first_token, target, scratch)
    elif is_held:
        linear.read_output(op, token - op.first_token, target, scratch)
    for k in range(op.target_width):
        target[k] = target[k] * op.scale if is_held else 0
