"""Says which compiled kernel runs each kind of operation.

Every kernel takes the step, its operation's address, a task's number, that task's share of the
rows, and the thread's scratch memory. Most go by the rows, and the others by the number.
"""

from camshaft.workers.backends.cpu.codegen.entries import Entry
from camshaft.workers.backends.cpu.codegen.host import HAS_AMX, MULTIPLIES_BFLOAT16
from camshaft.workers.backends.cpu.codegen.jit import Pointer, Record, kernel
from camshaft.workers.backends.cpu.codegen.simd import floats
from camshaft.workers.backends.cpu.kernels import (
    amx_linear,
    attention,
    delta_rule,
    embedding,
    experts,
    kv_cache,
    linear,
    low_rank,
    operation,
    quantized_linear,
    rowwise,
    short_convolution,
)
from camshaft.workers.backends.cpu.kernels.operation import (
    INT16_PAIRS,
    QUANTIZED,
    StepArrays,
    operation_at,
    view,
)
from camshaft.workers.backends.cpu.kernels.threads import share


def kernel_for(kind: int) -> Entry:
    if kind >= operation.LINEAR:
        return _multiply
    if kind in (operation.ROUTE, operation.SORT_BY_EXPERT, operation.SCATTER, operation.COMBINE):
        return _route
    if kind in (operation.EMBED, operation.EMBED_POSITIONS, operation.EMBED_SEGMENTS):
        return _embed
    own = {
        operation.ATTEND: attention.attend,
        operation.MERGE_SEGMENTS: attention.merge_segments,
        operation.DELTA_RULE: _run_delta_rule,
        operation.CONVOLVE: _convolve,
        operation.STORE_KV: _store_kv,
        operation.SHRINK: low_rank.shrink,
    }
    return own.get(kind, _transform_rows)


@Entry
def _embed(step: StepArrays, address: int, task: int, first: int, end: int, memory: int) -> None:
    op = view(operation_at(address), embedding.EmbedArguments)
    for row in range(first, end):
        index = step.positions[row]
        if op.kind == operation.EMBED:
            index = step.tokens[step.slots[row], index]
        elif op.kind == operation.EMBED_SEGMENTS:
            index = step.segments[row]
        embedding.embed_row(op, row, index, floats(memory))


@Entry
def _route(step: StepArrays, address: int, task: int, first: int, end: int, memory: int) -> None:
    op = view(operation_at(address), experts.ExpertArguments)
    if op.kind == operation.SORT_BY_EXPERT:
        experts.sort_rows(op, floats(memory))
        return
    for row in range(first, end):
        if op.kind == operation.ROUTE:
            experts.route_row(view(op, experts.RouteArguments), row)
        elif op.kind == operation.SCATTER:
            experts.scatter_row(op, row)
        else:
            experts.combine_row(op, row)


@Entry
def _store_kv(step: StepArrays, address: int, task: int, first: int, end: int, memory: int) -> None:
    op = view(operation_at(address), kv_cache.StoreArguments)
    heads = share(kv_cache.count_heads(op), op.pieces, task % op.pieces)
    for row in range(first, end):
        blocks = step.blocks[step.slots[row]]
        kv_cache.rotate_and_store(op, row, heads, step.positions[row], blocks, floats(memory))


@Entry
def _multiply(
    step: StepArrays, address: int, number: int, first: int, end: int, memory: int
) -> None:
    op = view(operation_at(address), linear.LinearArguments)
    interrupt = step.interrupt_signal, step.id
    if HAS_AMX and number == linear.ALL_PANELS:
        if first >= end:
            return
        task = linear.task_for_rows(op, first, end)
    else:
        task = linear.find_task(op, number)
    if HAS_AMX and linear.uses_amx(op.matrix, task.rows):
        amx_linear.run_task(op, task, floats(memory), interrupt)
    elif op.matrix.weight_format == QUANTIZED:
        quantized_linear.run_task(op, task, floats(memory), interrupt)
    else:
        linear.run_linear_task(op, task, floats(memory), interrupt)


@Entry
def _run_delta_rule(
    step: StepArrays, address: int, task: int, _first: int, _end: int, memory: int
) -> None:
    rule = view(operation_at(address), delta_rule.DeltaRuleArguments)
    # Go backwards: prompts come last in a step, and their tasks are the longest.
    request, head = divmod(rule.tasks - 1 - task, rule.value_heads)
    first = int(step.request_starts[request])
    end = int(step.request_starts[request + 1])
    position = int(step.positions[first])
    delta_rule.run_head(rule, head, first, end, position, step.states, floats(memory))


@Entry
def _convolve(step: StepArrays, address: int, task: int, first: int, end: int, memory: int) -> None:
    op = view(operation_at(address), short_convolution.ConvolutionArguments)
    for row in range(first, end):
        short_convolution.convolve_row(op, step, row)


@Entry
def _transform_rows(
    step: StepArrays, address: int, task: int, first: int, end: int, memory: int
) -> None:
    op = operation_at(address)
    for row in range(first, end):
        if op.kind == operation.NORMALIZE:
            rowwise.normalize_row(view(op, rowwise.NormArguments), row)
        elif op.kind == operation.ROUND:
            _round_row(view(op, linear.RoundArguments), row, task % op.pieces, floats(memory))
        elif op.kind == operation.GATE:
            linear.gate_row(view(op, linear.GateArguments), row)
        elif op.kind == operation.ADD:
            rowwise.add_row(view(op, rowwise.ScaleArguments), row)
        elif op.kind == operation.SCALE:
            rowwise.scale_row(view(op, rowwise.ScaleArguments), row)
        elif op.kind == operation.COPY or op.kind == operation.KEEP_ROWS:
            rowwise.copy_row(op, row, row if op.kind == operation.COPY else step.output_rows[row])
        elif op.kind == operation.ANGLES:
            rowwise.write_angles(view(op, rowwise.AngleArguments), step, row)
        elif op.kind == operation.OVERLAY:
            rowwise.overlay_row(view(op, rowwise.OverlayArguments), step, row)
        elif op.kind == operation.CLAMP:
            rowwise.clamp_row(view(op, rowwise.ClampArguments), row)
        elif op.kind == operation.POOL_SUM or op.kind == operation.POOL_MAX:
            last = step.output_rows[row]
            rowwise.pool_rows(view(op, rowwise.PoolArguments), row, last, step.positions[last] + 1)
        else:  # MULTIPLY or MULTIPLY_BY_SIGMOID
            rowwise.multiply_row(op, row)


@kernel
def _round_row(op: Record, row: int, piece: int, scratch: Pointer) -> None:
    """Convert a row of activations to the format that the next matrix multiplies."""
    if op.matrix.weight_format == QUANTIZED:
        quantized_linear.quantize_row(op, row, piece, scratch)
    elif op.matrix.weight_format == INT16_PAIRS:
        rowwise.round_row_to_int16(op, row)
        if HAS_AMX and linear.uses_amx(op.matrix, op.rows):
            amx_linear.split_row(op, row)
    elif MULTIPLIES_BFLOAT16:
        rowwise.round_row_to_bfloat16(op, row)
