"""Cuts a step's attention into tasks of about equal cost, for layers of one shape.

A *query* is one head of one row. The queries that share a KV head are numbered row by row. A task's
*item* is some consecutive queries of one request, for some KV heads, and a range of *segments*:
runs of tokens at fixed positions. A decode takes many KV heads at once, since they lie side by
side in each page, and a core reads long runs of memory faster.

Every segment has a softmax of its own, and they are merged in order. If an item has all the
segments of its queries, its task merges them as it goes. Otherwise it writes them out as *parts*,
which the next operation merges. The bits are the same either way.
"""

from typing import NamedTuple

from camshaft.workers.backends.cpu.codegen.attention_span import SPAN
from camshaft.workers.backends.cpu.codegen.host import TILE_ROWS
from camshaft.workers.backends.cpu.codegen.jit import Pointer, Record, kernel
from camshaft.workers.backends.cpu.codegen.simd import as_int32, floats
from camshaft.workers.backends.cpu.kernels.operation import StepArrays
from camshaft.workers.backends.cpu.kernels.threads import TASKS_PER_THREAD, divide_up, share

MOST_QUERIES = 96  # in an item, over all its KV heads
PARTS_WORDS = 8 << 20  # the memory for parts. What doesn't fit isn't split
UNSPLIT = -1
_FEWEST_QUERIES = 24  # in an item of a prompt. With fewer, it would wait for the cache to be read
_ITEM_WORDS = 7


class Plan(NamedTuple):
    """Two lists, each a count and then its items, and the memory that their parts go to."""

    items: int
    merges: int  # an item for each query that is split
    parts: int


class Item(NamedTuple):
    first: int  # query
    end: int
    first_head: int
    end_head: int
    first_segment: int
    end_segment: int
    part: int  # the first of these queries' parts, as [queries][KV heads][segments], or UNSPLIT


def segment_tokens(window: int, head_dim: int) -> int:
    """Short segments give more threads work, and take longer to merge.

    Models with wide heads have few of them to share out, and each span is more work.
    """
    if window <= 16 * SPAN:
        return SPAN
    return 2 * SPAN if head_dim >= 256 else 4 * SPAN


def list_words(queries: int, threads: int) -> int:
    """Return the size of either list, for a step with so many queries."""
    return 1 + _ITEM_WORDS * (queries + TASKS_PER_THREAD * threads)


@kernel
def count_items(address: int) -> int:
    return int(as_int32(floats(address))[0])


@kernel
def read_item(address: int, index: int) -> Item:
    at = as_int32(floats(address) + (1 + _ITEM_WORDS * index))
    return Item(at[0] + 0, at[1] + 0, at[2] + 0, at[3] + 0, at[4] + 0, at[5] + 0, at[6] + 0)


@kernel
def _append(address: int, item: Item) -> None:
    words: Pointer = as_int32(floats(address))
    for index in range(_ITEM_WORDS):
        words[1 + _ITEM_WORDS * words[0] + index] = item[index]
    words[0] += 1


@kernel
def first_seen(op: Record, step: StepArrays, row: int) -> int:
    return int(max(step.positions[row] + 1 - op.window, 0))


@kernel
def last_seen(op: Record, step: StepArrays, row: int) -> int:
    return int(min(step.horizons[row], step.positions[row] + op.lookahead))


@kernel
def find_context(op: Record, step: StepArrays, first: int, end: int) -> tuple[int, int]:
    """Return the bounds of the tokens that any of these queries sees."""
    queries_per_kv_head = op.heads // op.kv_heads
    first_token = first_seen(op, step, first // queries_per_kv_head)
    return first_token, last_seen(op, step, (end - 1) // queries_per_kv_head) + 1


@kernel
def _cost(op: Record, step: StepArrays, first: int, end: int) -> int:
    """Even one query takes as long as a tile of them, since it waits for memory."""
    first_token, end_token = find_context(op, step, first, end)
    return int(max(end - first, TILE_ROWS) * (end_token - first_token + SPAN))


@kernel
def write_plan(op: Record, step: StepArrays, threads: int) -> None:
    plan = op.plan
    as_int32(floats(plan.items))[0] = as_int32(floats(plan.merges))[0] = 0
    starts = step.request_starts
    queries_per_kv_head = op.heads // op.kv_heads
    wanted = TASKS_PER_THREAD * threads if threads > 1 else 1
    size = divide_up(op.rows * op.heads, wanted * TILE_ROWS) * TILE_ROWS
    size = min(max(size, _FEWEST_QUERIES), MOST_QUERIES)
    total = parts = 0
    for is_writing in (False, True):  # the first pass adds the costs up
        for request in range(len(starts) - 1):
            last = starts[request + 1] * queries_per_kv_head
            for first in range(starts[request] * queries_per_kv_head, last, size):
                end = min(first + size, last)
                cost = _cost(op, step, first, end)
                if is_writing:
                    parts = _add_items(op, step, first, end, cost * wanted // total, parts)
                else:
                    total += cost


@kernel
def _add_items(op: Record, step: StepArrays, first: int, end: int, pieces: int, parts: int) -> int:
    """Add about `pieces` items for these queries. Return the number of parts then in use."""
    first_token, end_token = find_context(op, step, first, end)
    origin = first_token // op.segment
    segments = divide_up(end_token, op.segment) - origin
    for_a_query = op.kv_heads * segments
    parts_after = parts + (end - first) * for_a_query
    groups = divide_up(op.kv_heads, MOST_QUERIES // (end - first))
    runs = max(min(pieces // groups, segments), 1)
    if parts_after * op.state_words > PARTS_WORDS:
        runs = 1
    groups = min(max(groups, pieces // runs), op.kv_heads)
    part = parts if runs > 1 else UNSPLIT
    for group in range(groups):
        heads = share(op.kv_heads, groups, group)
        for run in range(runs):
            low, high = share(segments, runs, run)
            _append(op.plan.items, Item(first, end, *heads, origin + low, origin + high, part))
    if runs == 1:
        return parts
    for query in range(first, end):
        own = parts + (query - first) * for_a_query
        merge = Item(query, query + 1, *share(op.kv_heads, 1, 0), origin, origin + segments, own)
        _append(op.plan.merges, merge)
    return int(parts_after)
