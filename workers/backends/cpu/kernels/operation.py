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
from typing import Any, NamedTuple, TypeAlias, get_type_hints

import numba
import numpy as np
from numba.extending import intrinsic

from camshaft.workers.backends.cpu.codegen.simd import Pointer, Record, floats, kernel

# Kinds that treat each row alone
EMBED, EMBED_POSITIONS, ANGLES, NORMALIZE, ROUND, KEEP_ROWS, COPY, ADD, GATE, STORE_KV = range(10)
SCALE, MULTIPLY, MULTIPLY_BY_SIGMOID, ROUTE, SCATTER, COMBINE = range(10, 16)
EMBED_SEGMENTS, POOL_SUM, POOL_MAX = range(16, 19)
# Kinds that divide their work into tasks in their own way
SORT_BY_EXPERT, ATTEND, DELTA_RULE = range(19, 22)
# Matrix multiplications. They come last, so that `kind >= LINEAR` finds them.
LINEAR, ADD_LINEAR, ACTIVATED_LINEAR, GATED_LINEAR, CAPPED_LINEAR = range(22, 27)

# Formats of weights and of the KV cache
BFLOAT16, FLOAT16, FLOAT32, INT16_PAIRS, BFLOAT16_PAIRS, QUANTIZED = range(6)
PLAIN_ROWS = 6  # a float32 embedding table in row-major order, not in panels

Arguments: TypeAlias = tuple[Any, ...]  # an instance of one kind's NamedTuple, or () for none

_ARGUMENT_FIELDS = 34  # the most that a kind may have. With the header, a row is six cache lines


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
    # Set at the start of each step
    rows: int = 0
    first_task: int = 0
    tasks: int = 0
    chain: int = 0  # the length of the chain that begins here, if one does: see `program`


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


@intrinsic  # type: ignore[untyped-decorator]
def view(typing_context: Any, op: Any, declaration: Any) -> Any:
    """In a kernel, `view(op, SomeArguments)` casts `op` to a record with those fields too."""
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
