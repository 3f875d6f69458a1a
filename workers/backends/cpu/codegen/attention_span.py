"""Emits the heart of attention: a tile of queries against one *span* of 64 cached tokens.

A query's *state* is that of an online softmax: its sums of weighted values, the total of its
weights, and its peak score. Scores are in base 2, so a weight is 2 ** (score - peak). Every output
has an accumulator of its own, so a query's bits don't depend on the others in its tile. A token
that it can't see changes nothing, whatever the cache holds there.

With an integer cache, both products are exact sums of int16 pairs, twice as fast as float32's. The
query is rounded to int16 once. Its weights, times the values' scales, are rounded for each span.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from llvmlite import ir

from camshaft.workers.backends.cpu.codegen.activation_functions import emit_soft_cap
from camshaft.workers.backends.cpu.codegen.formats import multiply_add_int16_pairs
from camshaft.workers.backends.cpu.codegen.host import LANES, TILE_ROWS, VECTOR_REGISTERS, padded
from camshaft.workers.backends.cpu.codegen.native import at, load_at, store_at
from camshaft.workers.backends.cpu.codegen.registers import (
    each_row_count,
    in_order,
    rolled_loop,
    variable,
)
from camshaft.workers.backends.cpu.codegen.simd import (
    F32,
    FLOAT16_BITS,
    FLOATS,
    I32,
    I64,
    INTS,
    ROUNDER,
    SHORTS,
    constant,
    emit_fold,
    emit_from_float16,
    emit_maximum,
    emit_multiply_add,
    emit_prefetch,
    emit_splat,
    int_constant,
)

PAGE_TOKENS = 16
SPAN_PAGES = 4
SPAN = SPAN_PAGES * PAGE_TOKENS
NO_PEAK = -3e38  # finite, or a span that the window hides would give NaN
# The words after a query's state. Its vector follows them.
# It sees the tokens from FIRST to LAST. Token 0's bias is at index BIAS of their table.
FIRST, LAST, SCALE, BIAS, _SHRINK, _FACTOR, _INVERSE = range(7)
QUERY_SCALARS = 16

_VECTORS = SPAN // LANES
_VECTOR_BYTES = 4 * LANES
_LINE_BYTES = 64
_ROUND_BYTES = SPAN_PAGES * _LINE_BYTES  # a line of each page
_MOST_ROWS_IN_TURN = 4
_WEIGHT_SUM = 32700.0  # of a span's int16 weights. Times an int16 value, it fits an int32
_LOWEST_EXPONENT = -60.0  # lower weights add nothing, and their products could be subnormal
# Polynomials for (2**x - 1) / x near 0, to within 7e-6 and 1e-8 of 2**x
_ROUGH_POWER = 0.693136734, 0.240225301, 0.0558382829, 0.00965671029
_EXACT_POWER = 0.693147188, 0.240226508, 0.0555035711, 0.00961808256, 0.00133908634, 1.54531629e-4


class PageLayout(NamedTuple):
    """One KV head's part of a page of 16 tokens. Sizes are in bytes.

        scales   [2][16] float32, of the keys and then of the values. Only integers have them
        keys     [head_dim][16]
        values   [16][padded head_dim]

    With integers every two rows are interleaved: two dimensions of keys, and two tokens of values.
    """

    head_dim: int
    item_bytes: int
    is_integer: bool

    @property
    def pairing(self) -> int:
        return 2 if self.is_integer else 1

    @property
    def keys_start(self) -> int:
        return 2 * 4 * PAGE_TOKENS if self.is_integer else 0

    @property
    def values_start(self) -> int:
        size = self.keys_start + PAGE_TOKENS * self.head_dim * self.item_bytes
        return size + -size % _LINE_BYTES

    @property
    def size(self) -> int:
        return self.values_start + PAGE_TOKENS * padded(self.head_dim) * self.item_bytes


class Scoring(NamedTuple):
    """What happens to the scaled scores before the softmax."""

    cap: float = 0.0
    has_bias: bool = False


def state_words(head_dim: int) -> int:
    """A state is the padded sums, a vector of totals, and the peak in every lane of a vector."""
    return padded(head_dim) + 2 * LANES


def query_words(head_dim: int) -> int:
    return state_words(head_dim) + QUERY_SCALARS + padded(head_dim)


class Arguments(NamedTuple):
    """The arguments of the function that `emit_span` writes."""

    rows: Any  # queries in the tile
    queries: Any
    pages: Any  # the addresses of the span's pages
    coming: Any  # likewise, of pages to prefetch, or `pages` itself for none
    scores: Any  # scratch memory, [TILE_ROWS][SPAN]
    first: Any  # the span's tokens that any query sees. With floats, all must see just these
    end: Any
    is_partial: Any  # some query sees less than the whole span
    start: Any  # the span's position
    biases: Any


def emit_span(builder: Any, page: PageLayout, scoring: Scoring, *values: Any) -> None:
    span = _Span(builder, page, scoring, Arguments(*values))
    for rows in each_row_count(builder, span.given.rows, TILE_ROWS):
        span.score(rows)
    is_partial = builder.icmp_signed("!=", span.given.is_partial, I64(0))
    with builder.if_else(is_partial) as branches:
        for branch, masks in zip(branches, (True, False), strict=True):
            with branch:
                for phase in (span.find_peak, span.weigh):  # apart, so that queries overlap
                    with rolled_loop(builder, span.given.rows) as row:
                        phase(row, masks)
    if page.is_integer:
        with rolled_loop(builder, span.given.rows) as row:
            span.round_weights(row)
    for rows in each_row_count(builder, span.given.rows, TILE_ROWS):
        span.add_values(rows)
    span.prefetch_the_rest()


def emit_merge(builder: Any, head_dim: int, target: Any, source: Any) -> None:
    """Merge the state at `source` into that at `target`. An empty one changes no bit of another."""
    totals = 4 * padded(head_dim)
    places = [at(builder, state, totals + _VECTOR_BYTES) for state in (target, source)]
    peaks = [load_at(builder, place, FLOATS) for place in places]
    peak = emit_maximum(builder, *peaks)
    store_at(builder, places[0], in_order(builder, peak))  # as in `find_peak`
    kept, added = (_power_of_two(builder, builder.fsub(each, peak), _EXACT_POWER) for each in peaks)
    for offset in range(0, totals + _VECTOR_BYTES, _VECTOR_BYTES):
        ours, theirs = (load_at(builder, at(builder, s, offset), FLOATS) for s in (target, source))
        merged = emit_multiply_add(builder, theirs, added, builder.fmul(ours, kept))
        store_at(builder, at(builder, target, offset), merged)


def _power_of_two(builder: Any, x: Any, coefficients: tuple[float, ...]) -> Any:
    """Emit 2**x for x up to 0. It is exactly 1 at 0, and a NaN comes through."""
    x = emit_maximum(builder, constant(_LOWEST_EXPONENT), x)
    rounder = constant(ROUNDER + 127)  # leaves a float's exponent field in the low bits
    shifted = builder.fadd(x, rounder)
    rest = builder.fsub(x, builder.fsub(shifted, rounder))
    series = constant(coefficients[-1])
    for coefficient in reversed((1.0, *coefficients[:-1])):
        series = emit_multiply_add(builder, series, rest, constant(coefficient))
    whole = builder.shl(builder.bitcast(shifted, INTS), int_constant(23))
    return builder.fmul(series, builder.bitcast(whole, FLOATS))


def _combine(vectors: list[Any], combine: Callable[[Any, Any], Any]) -> Any:
    """Combine them pairwise, which takes less time than one after another."""
    while len(vectors) > 1:
        vectors = [combine(*vectors[index : index + 2]) for index in range(0, len(vectors), 2)]
    return vectors[0]


class _Span:
    def __init__(self, builder: Any, page: PageLayout, scoring: Scoring, given: Arguments) -> None:
        self._builder = builder
        self._scoring = scoring
        self._page = page
        self.given = given
        has_coming = builder.icmp_signed("!=", given.coming, given.pages)
        self._all_bytes = I64(SPAN_PAGES * page.size)  # of the coming pages together
        self._prefetched = variable(builder, builder.select(has_coming, I64(0), self._all_bytes))
        self._power = _ROUGH_POWER if page.is_integer else _EXACT_POWER
        self._cached_bytes = LANES * page.pairing * page.item_bytes  # that fill one vector
        self._query_bytes = 4 * query_words(page.head_dim)
        self._totals = 4 * padded(page.head_dim)
        self._peak = self._totals + _VECTOR_BYTES
        self._scalars = 4 * state_words(page.head_dim)

    def score(self, rows: int) -> None:
        """Multiply the queries by the keys, some tokens at a time."""
        builder, page, given = self._builder, self._page, self.given
        width = _choose_width(rows, _VECTORS)
        tokens = width * LANES
        in_turn = self._rows_in_turn(width)
        row_bytes = PAGE_TOKENS * page.pairing * page.item_bytes
        turns, left_over = divmod(page.head_dim // page.pairing, in_turn)
        with rolled_loop(builder, self._divide_up(given.end, tokens)) as part:
            first_page = builder.mul(part, I64(tokens // PAGE_TOKENS))
            indexes = [builder.add(first_page, I64(n)) for n in range(tokens // PAGE_TOKENS)]
            pages = [self._find_page(given.pages, index) for index in indexes]
            sums = self._new_sums(rows, width)

            def emit_turn(turn: Any, count: int) -> None:
                start = page.keys_start, (turn, in_turn * row_bytes)
                vector = self._scalars + 4 * QUERY_SCALARS, (turn, 4 * in_turn)
                self._prefetch(count * len(pages) * row_bytes)
                for k in range(count):
                    keys = [
                        at(builder, each, *start, k * row_bytes + offset)
                        for each in pages
                        for offset in range(0, row_bytes, self._cached_bytes)
                    ]
                    queries = at(builder, given.queries, *vector, 4 * k)
                    self._multiply_add(sums, queries, self._query_bytes, keys)

            with rolled_loop(builder, I64(turns)) as turn:
                emit_turn(turn, in_turn)
            emit_turn(I64(turns), left_over)
            for row, totals in enumerate(sums):
                for index, total in enumerate(totals):
                    offsets = (part, 4 * tokens), 4 * SPAN * row + index * _VECTOR_BYTES
                    store_at(builder, at(builder, given.scores, *offsets), builder.load(total))

    def find_peak(self, row: Any, masks: bool) -> None:
        """Scale a query's scores, raise its peak, and note how much its earlier sums shrink."""
        builder = self._builder
        scale = self._broadcast(self._scalar(row, SCALE))
        scores = []
        for index in range(_VECTORS):
            score = self._to_floats(load_at(builder, self._score(row, index), FLOATS))
            if self._page.is_integer:
                score = builder.fmul(score, self._token_scales(index, of_values=False))
            score = self._cap_and_bias(row, index, builder.fmul(score, scale))
            if masks:
                score = builder.select(self._is_visible(row, index), score, constant(NO_PEAK))
            store_at(builder, self._score(row, index), score)
            scores.append(score)
        self._prefetch(_ROUND_BYTES)

        def highest(left: Any, right: Any) -> Any:
            return emit_maximum(builder, left, right)

        earlier = load_at(builder, self._of_query(row, self._peak), FLOATS)
        peak = highest(emit_fold(builder, _combine(scores, highest), highest), earlier)
        # Left to itself, LLVM stores only the lanes that rose, and masked stores are slow on AMD.
        store_at(builder, self._of_query(row, self._peak), in_order(builder, peak))
        shrink = _power_of_two(builder, builder.fsub(earlier, peak), self._power)
        store_at(builder, self._scalar(row, _SHRINK), builder.extract_element(shrink, I32(0)))

    def _cap_and_bias(self, row: Any, index: int, score: Any) -> Any:
        builder, given = self._builder, self.given
        if cap := self._scoring.cap / math.log(2):
            score = emit_soft_cap(builder, score, constant(cap), constant(2 / cap))
        if self._scoring.has_bias:
            origin = builder.sext(load_at(builder, self._scalar(row, BIAS), I32), I64)
            place = at(builder, given.biases, (origin, 4), (given.start, 4), index * _VECTOR_BYTES)
            bias = load_at(builder, place, FLOATS)
            score = emit_multiply_add(builder, bias, constant(1 / math.log(2)), score)
        return score

    def weigh(self, row: Any, masks: bool) -> None:
        """Turn a query's scores into weights, in place, and add them to its totals."""
        builder = self._builder
        peak = load_at(builder, self._of_query(row, self._peak), FLOATS)

        def masked(vector: Any, index: int) -> Any:
            if not masks:
                return vector
            return builder.select(self._is_visible(row, index), vector, constant(0.0))

        totals = load_at(builder, self._of_query(row, self._totals), FLOATS)
        totals = builder.fmul(totals, self._broadcast(self._scalar(row, _SHRINK)))
        weights = []
        for index in range(_VECTORS):
            below_peak = builder.fsub(load_at(builder, self._score(row, index), FLOATS), peak)
            weight = masked(_power_of_two(builder, below_peak, self._power), index)
            totals = builder.fadd(totals, weight)
            if self._page.is_integer:
                weight = builder.fmul(weight, self._token_scales(index, of_values=True))
                weight = masked(weight, index)
            store_at(builder, self._score(row, index), weight)
            weights.append(weight)
            if index % (_VECTORS // 2) == 0:
                self._prefetch(_ROUND_BYTES)
        store_at(builder, self._of_query(row, self._totals), totals)
        if self._page.is_integer:
            total = emit_fold(builder, _combine(weights, builder.fadd), builder.fadd)
            total = builder.extract_element(emit_maximum(builder, constant(1e-30), total), I32(0))
            store_at(builder, self._scalar(row, _FACTOR), builder.fmul(total, F32(1 / _WEIGHT_SUM)))
            store_at(builder, self._scalar(row, _INVERSE), builder.fdiv(F32(_WEIGHT_SUM), total))

    def round_weights(self, row: Any) -> None:
        builder = self._builder
        inverse = self._broadcast(self._scalar(row, _INVERSE))
        weights = [load_at(builder, self._score(row, index), FLOATS) for index in range(_VECTORS)]
        rounded = [emit_multiply_add(builder, each, inverse, constant(ROUNDER)) for each in weights]
        low_halves = ir.VectorType(I32, 2 * LANES)(list(range(0, 4 * LANES, 2)))
        for index in range(_VECTORS // 2):
            pair = (builder.bitcast(each, SHORTS) for each in rounded[2 * index : 2 * index + 2])
            store_at(builder, self._score(row, index), builder.shuffle_vector(*pair, low_halves))

    def add_values(self, rows: int) -> None:
        """Shrink the queries' sums, and add the span's weighted values, some columns at a time."""
        builder, page, given = self._builder, self._page, self.given
        vectors = padded(page.head_dim) // LANES
        width = _choose_width(rows, vectors)
        row_bytes = vectors * self._cached_bytes
        # Floats go token by token, since a weight of 0 wouldn't hide a NaN.
        count = self._rows_in_turn(width) if page.is_integer else 1
        tokens = count * page.pairing
        first_turn = builder.udiv(given.first, I64(tokens))
        turns = builder.sub(self._divide_up(given.end, tokens), first_turn)
        with rolled_loop(builder, I64(vectors // width)) as part:
            sums = self._new_sums(rows, width)
            with rolled_loop(builder, turns) as nth:
                turn = builder.add(first_turn, nth)
                index = builder.udiv(turn, I64(PAGE_TOKENS // tokens))
                within = builder.urem(turn, I64(PAGE_TOKENS // tokens))
                offsets = page.values_start, (within, count * row_bytes)
                start = self._find_page(given.pages, index)
                starts = at(builder, start, *offsets, (part, width * self._cached_bytes))
                self._prefetch(count * width * self._cached_bytes)
                for k in range(count):
                    values = [
                        at(builder, starts, k * row_bytes + n * self._cached_bytes)
                        for n in range(width)
                    ]
                    weights = at(builder, given.scores, (turn, 4 * count), 4 * k)
                    self._multiply_add(sums, weights, 4 * SPAN, values)
            for row, totals in enumerate(sums):
                self._add_to_state(I64(row), part, totals)

    def _add_to_state(self, row: Any, part: Any, totals: list[Any]) -> None:
        builder = self._builder
        for index, total in enumerate(totals):
            added = self._to_floats(builder.load(total))
            if self._page.is_integer:
                added = builder.fmul(added, self._broadcast(self._scalar(row, _FACTOR)))
            place = self._of_query(row, index * _VECTOR_BYTES, (part, len(totals) * _VECTOR_BYTES))
            shrink = self._broadcast(self._scalar(row, _SHRINK))
            result = emit_multiply_add(builder, load_at(builder, place, FLOATS), shrink, added)
            store_at(builder, place, result)

    def _rows_in_turn(self, width: int) -> int:
        """A turn prefetches as much as it reads. Of longer bursts, a core seems to drop a part."""
        return min(max(_ROUND_BYTES // (width * self._cached_bytes), 1), _MOST_ROWS_IN_TURN)

    def _prefetch(self, size: int) -> None:
        """Fetch `size` more bytes of the coming pages. All phases do, so that memory never idles.

        The pages take turns, line by line, since a core reads memory fastest from four places.
        """
        builder = self._builder
        is_due = builder.icmp_unsigned("<", builder.load(self._prefetched), self._all_bytes)
        with builder.if_then(is_due):
            self._prefetch_lines(size)

    def _prefetch_lines(self, size: int) -> None:
        builder = self._builder
        done = builder.load(self._prefetched)
        rounds = builder.udiv(done, I64(_ROUND_BYTES))
        for line in range(-(-size // _LINE_BYTES)):
            if size % _ROUND_BYTES:
                nth = builder.add(builder.udiv(done, I64(_LINE_BYTES)), I64(line))
                index = builder.urem(nth, I64(SPAN_PAGES))
                place = (builder.udiv(nth, I64(SPAN_PAGES)), _LINE_BYTES), 0
            else:  # whole rounds need no arithmetic
                index = I64(line % SPAN_PAGES)
                place = (rounds, _LINE_BYTES), line // SPAN_PAGES * _LINE_BYTES
            emit_prefetch(builder, at(builder, self._find_page(self.given.coming, index), *place))
        builder.store(builder.add(done, I64(size)), self._prefetched)

    def prefetch_the_rest(self) -> None:
        """The coming pages may be fuller than these, and have scales too."""
        builder = self._builder
        rounds = builder.udiv(builder.load(self._prefetched), I64(_ROUND_BYTES))
        with rolled_loop(builder, builder.sub(I64(self._page.size // _LINE_BYTES), rounds)):
            self._prefetch_lines(_ROUND_BYTES)

    def _new_sums(self, rows: int, width: int) -> list[list[Any]]:
        return [[variable(self._builder, FLOATS(None)) for _ in range(width)] for _ in range(rows)]

    def _multiply_add(
        self, sums: list[list[Any]], left: Any, stride: int, right: list[Any]
    ) -> None:
        """Add each row's word at `left` times the cached vectors at `right` to that row's sums."""
        builder = self._builder
        add = multiply_add_int16_pairs if self._page.is_integer else emit_multiply_add
        vectors: dict[int, Any] = {}
        for row, totals in enumerate(sums):
            factor = self._broadcast(at(builder, left, row * stride))
            for index, total in enumerate(totals):
                if index not in vectors:  # as late as possible, so that one row needs no registers
                    vectors[index] = self._load_cached(right[index])
                added = add(builder, factor, vectors[index], builder.load(total))
                builder.store(in_order(builder, added), total)

    def _load_cached(self, place: Any) -> Any:
        builder = self._builder
        if self._page.item_bytes == 1:
            narrow = load_at(builder, place, ir.VectorType(ir.IntType(8), 2 * LANES))
            return builder.bitcast(builder.sext(narrow, SHORTS), FLOATS)
        if self._cached_bytes < _VECTOR_BYTES:
            return emit_from_float16(builder, load_at(builder, place, FLOAT16_BITS))
        return load_at(builder, place, FLOATS)

    def _to_floats(self, sums: Any) -> Any:
        builder = self._builder
        return (
            builder.sitofp(builder.bitcast(sums, INTS), FLOATS) if self._page.is_integer else sums
        )

    def _is_visible(self, row: Any, index: int) -> Any:
        builder = self._builder
        first, last = (load_at(builder, self._scalar(row, word), I32) for word in (FIRST, LAST))
        ahead = builder.sub(last, builder.trunc(self.given.start, I32))
        aheads, widths = (
            builder.bitcast(emit_splat(builder, builder.bitcast(each, F32)), INTS)
            for each in (ahead, builder.sub(last, first))
        )
        distances = builder.sub(aheads, INTS(list(range(index * LANES, (index + 1) * LANES))))
        return builder.icmp_unsigned("<=", distances, widths)  # a later token's wraps around

    def _token_scales(self, index: int, of_values: bool) -> Any:
        page, token = divmod(index * LANES, PAGE_TOKENS)
        start = self._find_page(self.given.pages, I64(page))
        place = at(self._builder, start, 4 * (of_values * PAGE_TOKENS + token))
        return load_at(self._builder, place, FLOATS)

    def _find_page(self, table: Any, index: Any) -> Any:
        return load_at(self._builder, at(self._builder, table, (index, 8)), I64)

    def _of_query(self, row: Any, *offsets: int | tuple[Any, int]) -> Any:
        return at(self._builder, self.given.queries, (row, self._query_bytes), *offsets)

    def _scalar(self, row: Any, word: int) -> Any:
        return self._of_query(row, self._scalars + 4 * word)

    def _score(self, row: Any, index: int) -> Any:
        return at(self._builder, self.given.scores, (row, 4 * SPAN), index * _VECTOR_BYTES)

    def _broadcast(self, place: Any) -> Any:
        return emit_splat(self._builder, load_at(self._builder, place, F32))

    def _divide_up(self, count: Any, size: int) -> Any:
        return self._builder.udiv(self._builder.add(count, I64(size - 1)), I64(size))


def _choose_width(rows: int, vectors: int) -> int:
    """Return a tile's width in vectors. Few rows get more, or each sum would wait for its last."""
    fitting = (n for n in (8, 4) if rows * n <= VECTOR_REGISTERS // 2 and vectors % n == 0)
    return next(fitting, 2)
