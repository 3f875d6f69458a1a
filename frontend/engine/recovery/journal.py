"""Records every live request, with all that it takes to resume it in another engine core.

All messages about a sequence pass through here, in both directions, so the record is never behind
what a client has seen.
"""

import asyncio
import copy
import math
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Sequence
from itertools import count
from typing import Any

from camshaft.config import EngineConfig
from camshaft.errors import CamshaftError, GenerationError, OverloadedError, QueueTimeoutError
from camshaft.frontend.engine.demand import Demand
from camshaft.frontend.engine.live_requests import LiveRequest, LiveSequence
from camshaft.frontend.engine.recovery.quarantine import Quarantine
from camshaft.protocol.messages import Abort, Outputs, SetPriority, Task, ToCore

AnyRequest = LiveRequest[Any]

LONGEST_RETRY_AFTER_SECONDS = 60  # the openai SDK ignores a longer one
_FINISHES_REMEMBERED = 256
_FULL = "The waiting queue is full"
_TRY_AGAIN = "Try again later, or raise max_waiting_requests."
_FAILURES: dict[str, CamshaftError] = {
    "not_finite": GenerationError(
        "The model produced NaN or infinite values for this request. Its weights may be damaged."
    ),
    "grammar_failed": GenerationError(
        "The schema or grammar took too much work in mid-answer, or left only bad_words or the "
        "model's suppress_tokens. Make it simpler."
    ),
    "adapter_failed": GenerationError(
        "A worker couldn't load this request's adapter. The log has the cause."
    ),
    "crashed": GenerationError(
        "This request crashed the engine three times, so it was dropped. The log has the cause."
    ),
    "queue_full": OverloadedError(f"{_FULL}. {_TRY_AGAIN}"),
    "shed": OverloadedError(
        f"{_FULL}, and a more urgent request, or one of a smaller tenant, took this one's "
        f"place. {_TRY_AGAIN}"
    ),
    "queue_timeout": QueueTimeoutError(
        "The request didn't start within its queue_timeout. Try again later, or more urgently."
    ),
}


class Journal:
    def __init__(
        self, config: EngineConfig, send: Callable[[ToCore], bool], demand: Demand
    ) -> None:
        """`send` drops messages and returns False while the engine is down. See `replay`."""
        self.requests: dict[str, AnyRequest] = {}
        self.has_work = asyncio.Event()
        self.is_empty = asyncio.Event()
        self.is_empty.set()
        # A cluster listens for a request's outputs, and for its end.
        self.on_progress: Callable[[AnyRequest], None] = lambda request: None
        self.on_end: Callable[[AnyRequest], None] = lambda request: None
        self._send = send
        self._uses_priority = config.scheduling_policy == "priority"
        self._sequences: dict[int, AnyRequest] = {}  # by the id that the engine core knows
        self._withheld: set[int] = set()  # the sequences that the quarantine keeps out
        self._demand = demand  # counts the requests that aren't held
        self._held: dict[str, AnyRequest] = {}  # see `hold_from`
        self._holds_from: int | None = None
        self._deadlines: dict[str, asyncio.TimerHandle] = {}  # of requests that no core has seen
        self._ids = count()  # never reused, so a late output can't reach another request
        self._closed_by: CamshaftError | None = None
        self._quarantine = Quarantine()
        self._drain_rate = DrainRate()
        # With a tenth of the queue free again, those who come back will find room.
        self._room_for_retries = math.ceil(config.max_waiting_requests / 10)
        # The core bounds its own queue. This bound is for when it isn't there to do so.
        self._max_sequences = 2 * (config.max_waiting_requests + config.max_num_seqs)

    @property
    def has_suspects(self) -> bool:
        return bool(self._quarantine.strikes)

    def live_requests(self) -> Iterable[AnyRequest]:
        return self.requests.values()

    def add(self, request: AnyRequest, tasks: Sequence[Task], sheds: bool = True) -> None:
        if self._closed_by:
            raise copy.copy(self._closed_by)
        self._enter(request, [request.new_sequence(*each) for each in enumerate(tasks)])
        if sheds:
            self.shed(self._max_sequences)

    def shed(self, max_sequences: int) -> None:
        """Fail requests until the rest are within a limit. Call it just after adding one."""
        newest = next(reversed(self.requests.values()), None)
        while len(self._sequences) > max_sequences:
            worst = self._choose_to_shed()
            self._fail(worst, "queue_full" if worst is newest else "shed")

    def hand_over(self, request: AnyRequest, other: "Journal") -> None:
        """Move a request to another engine, where it goes on after the tokens that it has had."""
        self._withdraw(request, has_ended=False)
        self._drain_rate.note_finish(time.monotonic())
        other._enter(request, list(request.unfinished.values()))

    def abort(self, request_id: str) -> None:
        if request := self.requests.get(request_id):
            self._withdraw(request)
            request.abort()

    def set_priority(self, request_id: str, priority: int) -> None:
        if request := self.requests.get(request_id):
            before = request.job.urgency
            request.job.priority = priority
            if request_id in self._held:
                self._release_held()
            else:
                self._send(SetPriority(list(request.unfinished), priority))
                self._demand.change(before, request.job.urgency)

    def hold_from(self, priority: int | None) -> None:
        """Keep new requests of this priority and beyond from the core, so that it becomes idle."""
        if priority != self._holds_from:
            self._holds_from = priority
            self._release_held()

    def on_outputs(self, message: Outputs) -> None:
        for output in message.outputs:
            request = self._sequences.get(output.id)
            if request is None:
                continue  # it was on its way when the request was aborted
            if output.ending and output.ending in _FAILURES:
                self._fail(request, output.ending)
                continue
            request.on_output(output)
            self.on_progress(request)
            if output.id not in request.unfinished:
                del self._sequences[output.id]
                self._drain_rate.note_finish(time.monotonic())
                if not output.ending:  # a stop string, which the core knows nothing of
                    self._send(Abort([output.id]))
                if not request.unfinished:
                    self._forget(request)
        if self._quarantine.strikes:
            self._release_from_quarantine([output.id for output in message.outputs])

    def on_crash(self, in_flight: list[int]) -> None:
        """Tell the quarantine what was in flight, and fail the culprit once it is known."""
        live = [id for id in in_flight if id in self._sequences]
        if (culprit := self._quarantine.on_crash(live)) is not None:
            self._fail(self._sequences[culprit], "crashed")

    def replay(self) -> None:
        """Send everything to a new engine core, most urgent first."""
        self._withheld.clear()
        self._send_unless_kept_out(sorted(self._sequences, key=self._sort_key))

    def count_by_priority(self) -> dict[int, int]:
        return Counter(request.job.priority for request in self._sequences.values())

    def count_held(self) -> Counter[int]:
        counts = Counter[int]()
        for request in self._held.values():
            counts[request.job.priority] += len(request.unfinished)
        return counts

    def close(self, error: CamshaftError) -> None:
        """Fail every live request, and refuse all later ones with the same error."""
        self._closed_by = error
        self.fail_all(error)

    def fail_all(self, error: CamshaftError) -> None:
        for request in list(self.requests.values()):
            self._withdraw(request)
            request.fail(copy.copy(error), "engine_dead")

    def _enter(self, request: AnyRequest, sequences: list[LiveSequence]) -> None:
        if not self.requests:
            self._drain_rate.start(time.monotonic())
        self.requests[request.job.request_id] = request
        self.is_empty.clear()
        self.has_work.set()
        request.unfinished = {next(self._ids): sequence for sequence in sequences}
        self._sequences |= dict.fromkeys(request.unfinished, request)
        if self._must_hold(request):
            self._held[request.job.request_id] = request
        else:
            self._demand.change(added=request.job.urgency)
        self._send_unless_kept_out(list(request.unfinished))

    def _sort_key(self, id: int) -> tuple[int, int]:
        return self._sequences[id].job.priority if self._uses_priority else 0, id

    def _choose_to_shed(self) -> AnyRequest:
        """Choose as the engine core would: least urgent, not yet streaming, largest tenant."""
        sizes = Counter(request.job.tenant.name for request in self._sequences.values())

        def dispensability(id: int) -> tuple[int, bool, int, int]:
            request = self._sequences[id]
            size = sizes[request.job.tenant.name] if self._uses_priority else 0
            return self._sort_key(id)[0], not request.unfinished[id].tokens, size, id

        return self._sequences[max(self._sequences, key=dispensability)]

    def _release_from_quarantine(self, ids: list[int]) -> None:
        self._quarantine.clear(ids)
        withheld, self._withheld = self._withheld & self._sequences.keys(), set()
        self._send_unless_kept_out(sorted(withheld, key=self._sort_key))

    def _send_unless_kept_out(self, ids: list[int]) -> None:
        previous = None
        for id in ids:
            request = self._sequences[id]
            if request.job.request_id in self._held:
                self._watch_deadline(request)
            elif self._quarantine.strikes and not self._quarantine.allows(id):
                self._withheld.add(id)
            else:
                message = request.to_message(id)
                if request is previous:
                    message.shrink_to_sibling()
                if self._send(message):
                    self._drop_deadline(request)
                else:
                    self._watch_deadline(request)
                previous = request

    def _must_hold(self, request: AnyRequest) -> bool:
        priority = request.job.priority if self._uses_priority else 0
        return self._holds_from is not None and priority >= self._holds_from

    def _release_held(self) -> None:
        for request in [each for each in self._held.values() if not self._must_hold(each)]:
            del self._held[request.job.request_id]
            self._demand.change(added=request.job.urgency)
            self._send_unless_kept_out(list(request.unfinished))

    def _watch_deadline(self, request: AnyRequest) -> None:
        """Enforce a `queue_timeout` here, since the wait for a model to be loaded may be long."""
        id = request.job.request_id
        if id not in self._deadlines and (seconds := request.seconds_to_start()) is not None:
            loop = asyncio.get_running_loop()
            self._deadlines[id] = loop.call_later(seconds, self._fail, request, "queue_timeout")

    def _drop_deadline(self, request: AnyRequest) -> None:
        if timer := self._deadlines.pop(request.job.request_id, None):
            timer.cancel()

    def _fail(self, request: AnyRequest, outcome: str) -> None:
        self._withdraw(request)
        error = copy.copy(_FAILURES[outcome])
        if isinstance(error, OverloadedError):
            error.retry_after = self._drain_rate.seconds_to_finish(
                self._room_for_retries, time.monotonic()
            )
        request.fail(error, outcome)

    def _withdraw(self, request: AnyRequest, has_ended: bool = True) -> None:
        self._forget(request, has_ended)
        for id in request.unfinished:
            del self._sequences[id]
        self._send(Abort(list(request.unfinished)))
        if self._quarantine.strikes:
            self._release_from_quarantine(list(request.unfinished))

    def _forget(self, request: AnyRequest, has_ended: bool = True) -> None:
        del self.requests[request.job.request_id]
        self._drop_deadline(request)
        if not self._held.pop(request.job.request_id, None):
            self._demand.change(removed=request.job.urgency)
        if not self.requests:
            self.is_empty.set()
            self.has_work.clear()
        if has_ended:
            self.on_end(request)


class DrainRate:
    """Estimates when a refused client should come back, from how fast sequences have finished."""

    def __init__(self) -> None:
        self._times = deque[float](maxlen=_FINISHES_REMEMBERED)  # the start, and then each finish

    def start(self, now: float) -> None:
        """Note that the engine has work again. Its idle time says nothing about its rate."""
        self._times.clear()
        self._times.append(now)

    def note_finish(self, now: float) -> None:
        self._times.append(now)

    def seconds_to_finish(self, sequences: int, now: float) -> int:
        # If none has finished yet, the best guess is that one is about to.
        seconds_each = (now - self._times[0]) / max(len(self._times) - 1, 1)
        return min(max(math.ceil(sequences * seconds_each), 1), LONGEST_RETRY_AFTER_SECONDS)
