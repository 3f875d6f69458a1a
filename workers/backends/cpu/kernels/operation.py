"""The format of one recorded operation, which is a row of the table that `program` runs.

A row is a header that all operations have, followed by the arguments of its kind. Each kind
declares those beside its kernel, as a NamedTuple of ints, floats and other such tuples:

    class NormArguments(NamedTuple):
        weights: int
        epsilon: float

The recorder passes an instance to `Table.record`. A kernel is given `view(op, NormArguments)`: the
same bytes, typed so that it can read `op.epsilon` as well as the header's `op.source`.

Memory is passed by address, with 0 for none. Strides and widths count 4-byte words.
"""

from functools import cache
from typing import Annotated, Any, NamedTuple, TypeAlias, get_type_hints

import numpy as np

from camshaft.workers.backends.cpu.codegen.entries import Array
from camshaft.workers.backends.cpu.codegen.jit import Pointer, Record, intrinsic, kernel
from camshaft.workers.backends.cpu.codegen.simd import floats

# Kinds that make each row from the same row of their source, and so can join a chain
EMBED, EMBED_POSITIONS, EMBED_SEGMENTS, ANGLES, NORMALIZE, ROUND, COPY, ADD, GATE = range(9)
STORE_KV, SCALE, MULTIPLY, MULTIPLY_BY_SIGMOID, ROUTE, OVERLAY, CLAMP = range(9, 16)
# Kinds that go row by row too, but read or write other rows. KEEP_ROWS is the first.
KEEP_ROWS, SCATTER, COMBINE, POOL_SUM, POOL_MAX, CONVOLVE = range(16, 22)
# Kinds that divide their work into tasks in their own way
SORT_BY_EXPERT, ATTEND, MERGE_SEGMENTS, DELTA_RULE, SHRINK = range(22, 27)
# Matrix multiplications. They come last, so that `kind >= LINEAR` finds them.
LINEAR, ADD_LINEAR, ACTIVATED_LINEAR, GATED_LINEAR, CAPPED_LINEAR = range(27, 32)

# Formats of weights
BFLOAT16, FLOAT16, FLOAT32, INT16_PAIRS, BFLOAT16_PAIRS, QUANTIZED = range(6)
PLAIN_ROWS = 6  # a float32 embedding table in row-major order, not in panels

Arguments: TypeAlias = tuple[Any, ...]  # an instance of one kind's NamedTuple, or () for none

_ARGUMENT_FIELDS = 44  # the most that a kind may have. With the header, a row is eight cache lines

Column: TypeAlias = Annotated[Array, np.int32, 1]
Grid: TypeAlias = Annotated[Array, np.int32, 2]


class StepArrays(NamedTuple):
    """What the kernels read of a `Batch`, and of the slots' tables."""

    slots: Column
    positions: Column
    horizons: Column
    segments: Column
    output_rows: Column
    request_starts: Column
    states: Grid
    tokens: Grid
    blocks: Grid
    # The addresses of arrays that few steps have
    coordinates: int
    given_rows: int
    given: int
    given_stride: int
    adapters: int  # the address of each request's entries
    adapter_rows: int  # for each row its request, or NO_ADAPTER
    interrupt_signal: int  # its address
    id: int


class Header(NamedTuple):
    kind: int
    only_output_rows: bool  # it runs on the rows that are sampled or pooled, not on all
    rows_per_token: int  # 1, or inside a mixture of experts the number that each token chooses
    max_rows: int
    source: int
    source_stride: int
    source_width: int
    target: int
    target_stride: int
    target_width: int
    kernel: int = 0  # the address of its code: see `dispatch`
    joins_stage: bool = False  # it may run beside the operation before it
    # `program` sets the rest at the start of each step.
    rows: int = 0
    first_task: int = 0
    tasks: int = 0
    stage_start: int = 0  # the number of tasks in earlier stages
    stage_end: int = 0
    pieces: int = 1  # the tasks that share each row's columns, in a step of few rows
    chain: int = 1  # the number of operations that its tasks run
    is_in_tiles: bool = False  # its chain may have matrices, and takes rows as AMX does


def _fields(declaration: type) -> list[tuple[str, Any]]:
    """Translate a NamedTuple into the fields of a numpy dtype. Every number takes 8 bytes."""
    numbers = {int: np.int64, bool: np.int64, float: np.float64}
    hints = get_type_hints(declaration)
    return [(name, numbers.get(hint) or _fields(hint)) for name, hint in hints.items()]


OPERATION = np.dtype([*_fields(Header), ("arguments", np.int64, _ARGUMENT_FIELDS)])


@cache
def _record_type(declaration: type) -> np.dtype[Any]:
    record = np.dtype(_fields(Header) + _fields(declaration))
    assert record.itemsize <= OPERATION.itemsize, f"{declaration} has too many fields"
    return record


def encode(header: Header, arguments: Arguments) -> bytes:
    """Return the bytes of one `OPERATION`."""
    record = np.array((*header, *arguments), _record_type(type(arguments)))
    return record.tobytes().ljust(OPERATION.itemsize, b"\0")


@intrinsic
def operation_at(typing_context: Any, address: Any) -> Any:
    """In a kernel, return the `OPERATION` at an address."""
    import numba

    record = numba.from_dtype(OPERATION)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.inttoptr(values[0], context.get_value_type(record))

    return record(numba.int64), generate


@intrinsic
def view(typing_context: Any, op: Any, declaration: Any) -> Any:
    """In a kernel, `view(op, SomeArguments)` casts `op` to a record with those fields too."""
    import numba

    kind = declaration.instance_class
    # Without the last field, numba would warn wherever one kind's fields begin another's.
    record = numba.from_dtype(np.dtype([*_record_type(kind).descr, (kind.__name__, np.int8)]))

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.bitcast(values[0], context.get_value_type(record))

    return record(op, declaration), generate


@kernel
def source_row(op: Record, row: int) -> Pointer:
    return floats(op.source) + row * op.source_stride


@kernel
def target_row(op: Record, row: int) -> Pointer:
    return floats(op.target) + row * op.target_stride
