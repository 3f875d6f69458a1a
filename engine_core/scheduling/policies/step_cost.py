"""Predicts how long a step takes, from the steps measured so far.

Time is a sum of terms with non-negative weights: a fixed part; a curve in the number of rows, flat
while reading the weights hides the arithmetic and steeper later; the sampled rows; and attention,
which reads each request's context once and multiplies it by each of the request's rows.

With experts, a row also brings weights of its own to read. The second row brings nearly as many as
the first, and the hundredth none. That is one more term: the share of the experts that are read.

On a GPU, a step with too many rows for a CUDA graph is *eager*: the host launches its kernels one
by one, while the device runs them. So it takes the longer of that sum and the time for launching.
"""

from dataclasses import dataclass
from operator import mul
from typing import NamedTuple

from camshaft.protocol.messages import GraphCosts

_BENDS = (1, 4, 6, 12, 32, 128, 512)  # the numbers of rows at which the curve may steepen
_MEMORY = 8  # steps that a bucket's mean remembers
_HALF_LIFE = 500  # in steps: old buckets count for less, since the machine's speed drifts
_MIN_WEIGHT = 0.05
_STEPS_BETWEEN_FITS = 64  # a fit takes about a millisecond. A new shape of step gets one at once
_RIDGE = 1e-5
_LAUNCH_BOUND = 1.25  # an eager step within this factor of the launching says nothing of the device
_LAUNCHES_HIDDEN = 2  # a step that takes this many times the launching gains nothing from a graph
_NO_GRAPHS = GraphCosts()


class Work(NamedTuple):
    """The size of a step, in the quantities that decide its time."""

    rows: int = 0
    outputs: int = 0  # rows that are sampled: one for each request, and one for each draft
    context: int = 0  # tokens of KV that attention reads
    products: int = 0  # twice the query-key pairs, which keeps it a whole number

    def plus(self, computed: int, rows: int) -> "Work":
        """Add a request that runs `rows` rows after `computed` tokens."""
        return Work(
            self.rows + rows,
            self.outputs + 1,
            self.context + computed + rows,
            self.products + rows * (2 * computed + rows),
        )

    def plus_drafts(self, count: int, context: int) -> "Work":
        products = self.products + 2 * count * context
        return Work(self.rows + count, self.outputs + count, self.context + count, products)

    @classmethod
    def of(cls, computed: list[int], rows: list[int], drafts: int = 0) -> "Work":
        """Measure a step from each request's computed tokens and rows. `rows` include drafts."""
        products = 2 * sum(map(mul, rows, computed)) + sum(map(mul, rows, rows))
        return cls(sum(rows), len(rows) + drafts, sum(computed) + sum(rows), products)

    def terms(self, expert_share: float) -> list[float]:
        experts_read = 1 - (1 - expert_share) ** self.rows
        return [1, *self[1:], experts_read, *(max(self.rows - bend, 0) for bend in _BENDS)]


@dataclass(slots=True)
class _Bucket:
    """The running mean of steps of about one shape.

    The fit is made to these means, so a rare shape isn't drowned out by thousands of decodes.
    """

    terms: list[float]
    seconds: float
    count: int = 0
    last_seen: int = 0


class StepCost:
    def __init__(self, expert_share: float = 0.0, graphs: GraphCosts = _NO_GRAPHS) -> None:
        self._graphs = graphs
        self._expert_share = expert_share
        self._buckets: dict[tuple[int, ...], _Bucket] = {}
        self._weights: list[float] = []
        self._steps = self._next_fit = 0

    def observe(self, work: Work, seconds: float) -> None:
        if seconds < _LAUNCH_BOUND * self._launch_seconds(work):
            return
        self._steps += 1
        # Buckets are a factor of 1.4 wide in rows, and of 4 in the rest.
        shape = (work.rows**2).bit_length(), *(n.bit_length() // 2 for n in work[1:3])
        terms = work.terms(self._expert_share)
        seconds = max(seconds, 1e-6)
        bucket = self._buckets.setdefault(shape, _Bucket(terms, seconds))
        # Noise only ever makes a step slower. So cap an outlier at three times the mean, and start
        # afresh if the mean itself turns out to have been one.
        if seconds < bucket.seconds / 3:
            bucket.count = 0
        seconds = min(seconds, 3 * bucket.seconds)
        if bucket.count < 2:
            self._next_fit = 0
        bucket.count += 1
        bucket.last_seen = self._steps
        share = 1 / min(bucket.count, _MEMORY)
        bucket.terms = [
            old + share * (new - old) for old, new in zip(bucket.terms, terms, strict=True)
        ]
        bucket.seconds += share * (seconds - bucket.seconds)

    def predict(self, work: Work) -> float:
        """Predict a step's time in seconds. Returns 0 until a step has been measured."""
        if self._steps >= self._next_fit:  # fitting waits until somebody asks
            self._weights = self._fit()
            self._next_fit = self._steps + _STEPS_BETWEEN_FITS
        on_device = float(sum(map(mul, self._weights, work.terms(self._expert_share))))
        return on_device and max(on_device, self._launch_seconds(work))

    def hides_launches(self, work: Work) -> bool:
        """Whether a step is so long that it would take no longer without a CUDA graph."""
        return self.predict(work) > _LAUNCHES_HIDDEN * self._graphs.launch_seconds

    def _launch_seconds(self, work: Work) -> float:
        return self._graphs.launch_seconds if work.rows > self._graphs.most_rows else 0.0

    def _fit(self) -> list[float]:
        """Fit the weights by least squares on the relative error, dropping negative terms."""
        rows = []
        targets = []
        for bucket in self._buckets.values():
            recency = max(0.5 ** ((self._steps - bucket.last_seen) / _HALF_LIFE), _MIN_WEIGHT)
            targets.append((recency * min(bucket.count, _MEMORY)) ** 0.5)
            rows.append([term * targets[-1] / bucket.seconds for term in bucket.terms])
        columns = list(zip(*rows, strict=True))
        gram = [[sum(map(mul, a, b)) for b in columns] for a in columns]
        moments = [sum(map(mul, column, targets)) for column in columns]
        kept = [term for term, moment in enumerate(moments) if moment]
        while True:
            weights = dict(zip(kept, _solve(gram, moments, kept), strict=True))
            worst = min(
                kept, key=lambda term: weights[term] * gram[term][term] ** 0.5, default=None
            )
            if worst is None or weights[worst] >= 0:
                return [weights.get(term, 0.0) for term in range(len(columns))]
            kept.remove(worst)


def _solve(gram: list[list[float]], moments: list[float], kept: list[int]) -> list[float]:
    """Solve by Gauss-Jordan. It needs no pivots: the ridge makes the matrix positive definite."""
    rows = [[gram[i][j] for j in kept] + [moments[i]] for i in kept]
    for index, row in enumerate(rows):
        row[index] *= 1 + _RIDGE
    for index in range(len(rows)):
        pivot = [value / rows[index][index] for value in rows[index]]
        rows = [[a - row[index] * b for a, b in zip(row, pivot, strict=True)] for row in rows]
        rows[index] = pivot
    return [row[-1] for row in rows]
