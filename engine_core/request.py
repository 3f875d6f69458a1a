"""A request as the scheduler sees it, and the lease that it holds while it runs."""

from array import array
from bisect import bisect_right
from dataclasses import dataclass, field
from hashlib import sha256
from operator import attrgetter

from camshaft.engine_core.acceptance import Acceptance
from camshaft.engine_core.shares import Share
from camshaft.protocol.messages import (
    Adapter,
    Ending,
    GrammarCost,
    Picture,
    RequestStats,
    Task,
    Tenant,
)
from camshaft.protocol.steps import Snapshot


@dataclass(slots=True, eq=False)
class Request:
    id: int
    tokens: list[int]  # the prompt, then every committed token
    prompt_length: int
    task: Task
    max_length: int  # the most that `tokens` may grow to
    stop_tokens: frozenset[int]
    scored: int  # prompt logprobs are still wanted from this position on
    given_priority: int  # as the caller set it
    priority: int  # the effective one: it differs after aging, and under FCFS
    first_priority: int  # what `priority` was on arrival
    tenant: Tenant
    grammar_cost: GrammarCost | None
    share: Share  # the token count of its user, at its priority
    arrival: int  # a sequence number
    arrival_time: float
    last_served: float
    block_size: int
    is_streamed: bool
    cache_salt: bytes = b""
    pictures: list[Picture] = field(default_factory=list)
    adapter: Adapter | None = None
    adapter_share: float = 0.0  # its size, as a fraction of the model's
    block_hashes: list[bytes] = field(default_factory=list)
    # Both are positions, counted in logical blocks. See `cache/prefixes.py` and `cache/states.py`.
    resume_points: set[int] = field(default_factory=set)
    latest_snapshots: list[int] = field(default_factory=list)
    logical_offered: int = 0  # leading logical blocks already offered to the disk
    has_waited_for_disk: bool = False
    acceptance: Acceptance = field(default_factory=Acceptance)
    lease: "Lease | None" = None
    stats: RequestStats | None = None  # None until its first step
    is_prompt_charged: bool = False
    stats_changed: bool = False
    has_evicted_out_of_order: bool = False  # see `may_displace`

    @property
    def sort_key(self) -> tuple[int, int]:
        """The order of service: lower goes first, and is preempted last. Keys never tie."""
        return self.priority, self.arrival

    def may_displace(self, other: "Request") -> bool:
        """Whether this request may preempt `other` in order to be admitted.

        Aging and `set_priority` can reverse two requests' order again and again, and they would
        then evict each other for ever. The order of their priorities on arrival never changes, so
        a request may evict against that order only once.
        """
        is_in_order = self.first_priority < other.first_priority
        return self.priority < other.priority and (is_in_order or not self.has_evicted_out_of_order)

    def note_eviction_of(self, victim: "Request") -> None:
        if self.priority < victim.priority and self.first_priority >= victim.first_priority:
            self.has_evicted_out_of_order = True

    @property
    def has_begun(self) -> bool:
        """Whether its wait in the queue is over, as `queue_timeout` counts it."""
        return self.stats is not None or self.has_waited_for_disk

    @property
    def has_output(self) -> bool:
        return len(self.tokens) > self.prompt_length

    @property
    def reusable_tokens(self) -> int:
        """The number of leading tokens that may come from the cache: nobody needs their logits."""
        return (self.scored if self.scored < self.prompt_length else len(self.tokens)) - 1

    def block_hash(self, logical: int) -> bytes:
        """Hash a logical block together with the previous hash, so that it names the whole prefix.

        The hash is cryptographic, so that nobody can craft a prompt that collides with another's.
        """
        hashes = self.block_hashes
        while len(hashes) <= logical:
            first = len(hashes) * self.block_size
            tokens = array("i", self.tokens[first : first + self.block_size])
            parent = hashes[-1] if hashes else self.cache_salt
            content = parent + tokens.tobytes()
            position = first
            while (picture := self.picture_from(position)) and picture.start < first + len(tokens):
                content += picture.digest + picture.start.to_bytes(4)
                position = picture.end
            hashes.append(sha256(content).digest())
        return hashes[logical]

    def picture_from(self, position: int) -> Picture | None:
        """The picture that has this position, or else the next one."""
        index = bisect_right(self.pictures, position, key=attrgetter("end"))
        return self.pictures[index] if index < len(self.pictures) else None

    def charge_prompt(self, cached_tokens: int) -> None:
        """Charge the tenant for the prompt, only once: a preemption isn't the tenant's fault."""
        if not self.is_prompt_charged:
            self.is_prompt_charged = True
            self.share.charge(len(self.tokens) - cached_tokens)

    def extend(self, sampled: list[int]) -> tuple[list[int], Ending | None]:
        """Append tokens until one ends the request. Returns the tokens kept, and the ending."""
        tokens = self.tokens
        if len(tokens) == self.max_length:  # `max_tokens` is 0: it only scores its prompt
            return [], "length"
        before = len(tokens)
        for token in sampled:
            tokens.append(token)
            if token in self.stop_tokens:
                return tokens[before:], "stop"
            if len(tokens) == self.max_length:
                return tokens[before:], "length"
        return sampled, None


@dataclass(slots=True, eq=False)
class Lease:
    """A request's slot, blocks and progress, from one admission until it is preempted or ends.

    A result that arrives for an ended lease is dropped. That is all that it takes to keep several
    steps in flight safely, because the request's next lease starts from what was confirmed.
    """

    request: Request
    slot: int
    blocks: list[int]  # its block table: see `protocol.cache_groups`
    capacity: int  # the tokens that the table covers
    states: list[int]  # its confirmed recurrent state, and then one for each step in flight
    confirmed: int  # tokens whose KV a worker has reported written: vLLM's num_computed_tokens
    planned: int  # what that will be after the steps in flight, if all their drafts are accepted
    logical_indexed: int  # leading logical blocks already offered to the prefix cache
    has_started: bool = False  # it has been in a step. A prompt may be admitted long before that
    waits_for_disk: bool = False  # it wants no tokens, and `confirmed` may not be true yet
    waits_for_adapter: bool = False  # it wants no tokens
    blocks_sent: int = 0  # leading blocks that the workers know of
    offered_drafts: int = 0  # by its latest result, if the drafter makes offers
    snapshots: list[list[Snapshot]] = field(default_factory=list)  # for each step in flight
    encoded_picture: Picture | None = None  # the one whose features the workers hold for it
    pixels_sent: int = 0  # bytes, of the picture that is being encoded
    # Both follow from the fields above. They are stored because every step reads them.
    is_prefilling: bool = field(init=False)
    pass_key: tuple[int, bool, int] = field(init=False)

    def __post_init__(self) -> None:
        self.update_pass_key()

    def update_pass_key(self) -> None:
        """Recompute the planner's sort key: by priority, and then decodes before prefills.

        Decodes go first so that a long prompt never stalls a stream.
        """
        request = self.request
        self.is_prefilling = len(request.tokens) - self.planned > 1
        self.pass_key = request.priority, self.is_prefilling, request.arrival

    @property
    def adapter_digest(self) -> bytes:
        return self.request.adapter.digest if self.request.adapter else b""

    def grammar_seconds(self) -> float:
        """The time that the request's grammar adds to its next step.

        The first step may include compiling, since the worker's cache may have dropped the grammar.
        """
        if not (cost := self.request.grammar_cost):
            return 0.0
        return cost.mask_seconds + (0.0 if self.has_started else cost.compile_seconds)

    def can_take_cached_block(self) -> bool:
        """Whether the next block could come from the prefix cache. Valid only before it starts."""
        is_aligned = self.confirmed == self.capacity and not self.waits_for_disk
        return (
            is_aligned and self.confirmed + self.request.block_size <= self.request.reusable_tokens
        )

    def next_to_encode(self) -> Picture | None:
        """The picture at which the prompt must stop until the tower has encoded it."""
        encoded = self.encoded_picture
        return self.request.picture_from(max(self.planned, encoded.end if encoded else 0))

    def waits_for_tower(self) -> bool:
        picture = self.next_to_encode()
        return picture is not None and picture.start <= self.planned and self.wanted_tokens() > 0

    def wanted_tokens(self) -> int:
        """The number of tokens that are known but not yet planned. As in vLLM, a decode is 1."""
        if self.waits_for_disk or self.waits_for_adapter:
            return 0
        behind = len(self.request.tokens) - self.planned
        if behind > 0:
            return behind
        # A step in flight is sampling the next token. Run that one too, unless it is the last.
        return 1 if self.planned + 1 < self.request.max_length else 0
