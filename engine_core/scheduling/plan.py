"""One step and its budgets, while it is being planned and then while it is in flight."""

from bisect import bisect_right
from dataclasses import dataclass
from operator import add, attrgetter
from typing import NamedTuple

from camshaft.engine_core.request import Lease, Request
from camshaft.engine_core.scheduling.policies.pacing import Pace
from camshaft.engine_core.scheduling.policies.step_cost import Work
from camshaft.protocol.messages import Picture, RequestStats
from camshaft.protocol.steps import Admission, Step, TowerWork

_PIXEL_BYTES_IN_STEP = 1 << 20  # a worker can't be interrupted while it reads a step


@dataclass(slots=True)
class Budget:
    """A step's two budgets. Scheduling n tokens costs n tokens, and n + `extra_rows` input rows.

    The extra rows are the drafter's. They are charged for requests that really run, never set aside
    for every slot.
    """

    tokens: int
    rows: int
    extra_rows: int

    def room(self) -> int:
        """The most tokens that one more request could have. It may be negative."""
        rows = self.rows - self.extra_rows
        return rows if rows < self.tokens else self.tokens

    def room_for_more(self) -> int:
        """The room for drafts or further tokens of requests that have paid their extra rows."""
        return min(self.tokens, self.rows)

    def charge(self, tokens: int, requests: int) -> None:
        """Spend on tokens, and on the extra rows of `requests` that join the step."""
        self.tokens -= tokens
        self.rows -= tokens + requests * self.extra_rows


class TowerGrant(NamedTuple):
    """A step's time for encoding the picture that a lease waits for."""

    lease: Lease
    picture: Picture
    seconds: float


class Plan:
    priority: int  # that of the step's most urgent requests, its *leaders*
    # Set by `seal`
    step: Step
    computed: list[int]  # for each request, the tokens that were computed before this step
    rows: list[int]  # for each request, its tokens and drafts in this step

    def __init__(
        self, running: list[Lease], budget: Budget, chunk_limit: int | None, now: float
    ) -> None:
        """A `chunk_limit` of None means that prompts can't be chunked, as in an encoder."""
        self.budget = budget
        self.chunk_limit = chunk_limit
        self.now = now
        self.order = sorted(running, key=attrgetter("pass_key"))
        self.cursor = 0  # the next lease of `order` to visit
        self.tokens: dict[Lease, int] = {}
        self.drafts: dict[Lease, int] = {}
        self.tower: TowerGrant | None = None
        self.preempted: set[Request] = set()
        self.pace: Pace | None = None
        self.admitting = True  # false once a waiting request has failed to get in
        self.has_riders = False  # the pass has reached less urgent work, which the pace limits
        # The sort key of the first request left waiting. It had its chance, so it can't interrupt.
        self.passed_over: tuple[int, int] | None = None

    def has_room(self) -> bool:
        return self.budget.room() > 0 and not (self.pace and self.pace.spent)

    def at_cursor(self, priority: int) -> Lease | None:
        """The next lease to visit, if it has this priority."""
        if self.cursor < len(self.order) and self.order[self.cursor].request.priority == priority:
            return self.order[self.cursor]
        return None

    def end_of(self, priority: int) -> int:
        """The index in `order` after the last lease of this priority."""
        return bisect_right(self.order, priority, self.cursor, key=attrgetter("request.priority"))

    def work(self) -> Work:
        rows = [tokens + self.drafts.get(lease, 0) for lease, tokens in self.tokens.items()]
        return Work.of([lease.planned for lease in self.tokens], rows, sum(self.drafts.values()))

    def room_for_prompts(self, computed: int) -> int:
        """About how many more prompt tokens the step can take, by its budget and its pace."""
        tokens = self.budget.room()
        if self.pace and tokens > 0:
            return max(self.pace.count_fitting(computed, tokens), min(self.pace.min_tokens, tokens))
        return tokens

    def offer(self, lease: Lease, limit: int | None = None) -> int:
        """The number of further tokens that the budget and the pace allow a lease. May be <= 0."""
        if self.chunk_limit is None:
            return self._offer_whole(lease, limit)
        granted = self.tokens.get(lease, 0)
        room = self.budget.room_for_more() if granted else self.budget.room()
        tokens = min(min(lease.wanted_tokens(), self.chunk_limit) - granted, room)
        tokens = tokens if limit is None else min(tokens, limit)
        position = lease.planned + granted
        if lease.request.pictures and (picture := lease.next_to_encode()):
            tokens = min(tokens, picture.start - position)
        if self.pace and tokens > 0:
            if self.has_riders and not granted:
                self.pace.set_aside(lease.grammar_seconds())
                digest = lease.adapter_digest
                if digest and all(other.adapter_digest != digest for other in self.tokens):
                    self.pace.set_aside_for_weights(lease.request.adapter_share)
            tokens = self.pace.fit(position, tokens)
        picture = lease.encoded_picture
        if picture and picture.is_indivisible and 0 < tokens < picture.end - position:
            # A leader may overrun the pace for it, as for its smallest chunk.
            fits = picture.end - position <= min(room, limit or room) and not self.has_riders
            return picture.end - position if fits else 0
        return tokens

    def offer_tower(self, limit: int | None) -> int:
        """The number of prompt tokens whose time the tower may have instead.

        It never rides along, because its smallest piece of work is too long for that.
        """
        tokens = min(self.budget.room(), limit or self.budget.tokens, self.chunk_limit or 0)
        if self.tower or self.has_riders or tokens <= 0:
            return 0
        return self.pace.fit(0, tokens) if self.pace else tokens

    def grant_tower(self, lease: Lease, tokens: int, seconds: float) -> None:
        picture = lease.next_to_encode()
        assert picture
        self.tower = TowerGrant(lease, picture, seconds)
        self.budget.charge(tokens, requests=0)
        if self.pace:
            self.pace.charge(0, tokens)

    def _offer_whole(self, lease: Lease, limit: int | None) -> int:
        """Offer a whole input or nothing. The first ignores the pace, or it might never run."""
        tokens = 0 if lease in self.tokens else lease.wanted_tokens()
        if not 0 < tokens <= min(self.budget.room(), limit or tokens):
            return 0
        is_too_slow = self.pace and self.tokens and self.pace.fit(0, tokens) < tokens
        return 0 if is_too_slow else tokens

    def grant(self, lease: Lease, tokens: int) -> None:
        """Schedule tokens. A prompt may get two grants: as a short prompt, and then in its turn."""
        granted = self.tokens.get(lease, 0)
        self.tokens[lease] = granted + tokens
        self.budget.charge(tokens, requests=0 if granted else 1)
        if self.pace:
            self.pace.charge(lease.planned + granted, tokens)

    def grant_plain_decodes(self, priority: int) -> None:
        """Move the cursor over leases that want one token and have the block for it.

        This is a fast path. `offer` and `grant` would do the same, but most rows of most steps
        are such decodes.
        """
        if self.has_riders:
            return
        granted = self.tokens
        before = len(granted)
        limit = min(self.budget.tokens, self.budget.rows // (1 + self.budget.extra_rows))
        for index in range(self.cursor, min(self.cursor + limit, len(self.order))):
            lease = self.order[index]
            request = lease.request
            end = lease.planned + 1
            is_decode = len(request.tokens) <= end < request.max_length and lease.has_started
            if not is_decode or end > lease.capacity or request.priority != priority:
                break
            granted[lease] = 1
        self.cursor += (count := len(granted) - before)
        self.budget.charge(count, requests=count)

    def grant_drafts(self, lease: Lease, drafts: int) -> None:
        self.drafts[lease] = drafts
        self.budget.charge(drafts, requests=0)

    def withdraw(self, victim: Lease) -> None:
        """Take a lease out of the pass, with all that it was granted."""
        self.preempted.add(victim.request)
        index = self.order.index(victim)
        del self.order[index]
        if index < self.cursor:  # later leases have moved down by one
            self.cursor -= 1
        if self.tower and self.tower.lease is victim:
            self.tower = None
        if victim in self.tokens:
            refund = self.tokens.pop(victim) + self.drafts.pop(victim, 0)
            self.budget.charge(-refund, requests=-1)

    def seal(self, step_id: int) -> None:
        """Build the `Step`. Leases advance only here, so a withdrawal has nothing to undo."""
        step = self.step = Step(step_id)
        step.slots = [lease.slot for lease in self.tokens]
        step.num_tokens = list(self.tokens.values())
        step.num_drafts = [0] * len(self.tokens)
        if self.drafts:
            step.num_drafts = [self.drafts.get(lease, 0) for lease in self.tokens]
        self.computed = [lease.planned for lease in self.tokens]
        self.rows = list(map(add, step.num_tokens, step.num_drafts))
        for lease, rows in zip(self.tokens, self.rows, strict=True):
            if not lease.has_started:
                _add_admission(lease, step, self.now)
            if lease.blocks_sent < len(lease.blocks):
                _add_new_blocks(lease, step)
            lease.planned += rows
            if lease.is_prefilling:  # this step may have finished its prefill
                lease.update_pass_key()
        if self.tower:
            _add_tower_work(self.tower, step, self.now)

    def leases(self) -> list[Lease]:
        """Every lease that the step works for."""
        return [*self.tokens, self.tower.lease] if self.tower else list(self.tokens)

    def undo(self) -> None:
        """Roll back an interrupted step. Workers keep its admissions, blocks and pixels."""
        for lease, rows in zip(self.tokens, self.rows, strict=True):
            lease.planned -= rows
            lease.update_pass_key()


def _add_admission(lease: Lease, step: Step, now: float) -> None:
    request = lease.request
    lease.has_started = True
    request.stats = request.stats or RequestStats(now - request.arrival_time, lease.planned, 0)
    request.stats_changed = True
    step.admissions.append(
        Admission(
            slot=lease.slot,
            token_ids=request.tokens.copy(),
            prompt_length=request.prompt_length,
            computed=lease.planned,
            scored=request.scored,
            task=request.task,
            adapter=lease.adapter_digest,
            pictures=[each.without_pixels() for each in request.pictures],
        )
    )


def _add_new_blocks(lease: Lease, step: Step) -> None:
    sent = lease.blocks_sent
    step.block_slots += [lease.slot] * (len(lease.blocks) - sent)
    step.block_indexes += range(sent, len(lease.blocks))
    step.block_ids += lease.blocks[sent:]
    lease.blocks_sent = len(lease.blocks)


def _add_tower_work(grant: TowerGrant, step: Step, now: float) -> None:
    lease, picture, seconds = grant
    if not lease.has_started:
        _add_admission(lease, step, now)
    pixels = picture.pixels[lease.pixels_sent : lease.pixels_sent + _PIXEL_BYTES_IN_STEP]
    lease.pixels_sent += len(pixels)
    step.tower_work = TowerWork(lease.slot, picture.digest, pixels, seconds)
