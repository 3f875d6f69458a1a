"""A request, and a lease: one stay of that request on the device."""

from dataclasses import dataclass, field

from camshaft.engine_core.acceptance import Acceptance
from camshaft.protocol.messages import Ending, RequestStats, Sampling


@dataclass(slots=True, eq=False)
class Request:
    id: int
    tokens: list[int]  # the prompt, then every committed token
    prompt_length: int
    max_length: int
    sampling: Sampling
    stop_tokens: frozenset[int]
    scored: int  # leading tokens that need no prompt logprob, or have had it
    given_priority: int
    priority: int  # the same, unless it has aged or the policy is FCFS
    arrival: int
    arrival_time: float
    last_served: float
    block_hashes: list[bytes] = field(default_factory=list)
    acceptance: Acceptance = field(default_factory=Acceptance)
    lease: "Lease | None" = None
    stats: RequestStats | None = None  # from the first admission on
    stats_changed: bool = False

    @property
    def rank(self) -> tuple[int, int]:
        """Lower is served sooner. Ranks never tie."""
        return self.priority, self.arrival

    @property
    def reusable_tokens(self) -> int:
        """How many leading tokens may come from the cache: those whose logits nobody needs."""
        return (self.scored if self.scored < self.prompt_length else len(self.tokens)) - 1

    def extend(self, sampled: list[int]) -> tuple[list[int], Ending | None]:
        """Append tokens up to the first that ends the request. Returns those kept."""
        tokens = self.tokens
        if len(tokens) == self.max_length:  # max_tokens was 0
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
    """Preemption, abort or finish ends a lease, and a result for an ended lease is dropped.

    That one test is all that steps in flight need: the next lease starts from confirmed facts.
    """

    request: Request
    slot: int
    blocks: list[int]
    confirmed: int  # tokens whose KV a result has vouched for
    planned: int  # the same after the steps in flight, if all their drafts are accepted
    blocks_indexed: int  # leading blocks already offered to the prefix index
    blocks_sent: int = 0  # leading blocks that the workers know of. 0: they know nothing yet
    pass_key: tuple[int, bool, int] = field(init=False)  # kept, because every step sorts by it

    def __post_init__(self) -> None:
        self.update_pass_key()

    def update_pass_key(self) -> None:
        """By priority; then decodes before prompt chunks, so a long prompt stalls no stream."""
        request = self.request
        self.pass_key = request.priority, len(request.tokens) - self.planned > 1, request.arrival

    def wanted_tokens(self) -> int:
        """There are no phases: the computed count catches up with the length."""
        behind = len(self.request.tokens) - self.planned
        if behind > 0:
            return behind
        # A step in flight is sampling the next token. Run that one too, unless it is the last.
        return 1 if self.planned + 1 < self.request.max_length else 0
