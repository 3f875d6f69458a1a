"""What the engine core and the workers say to each other, as msgpack over the ring.

A request is sent once, when it takes a slot. After that a step names only the slot and a count:
workers know where each slot has got to, and read its tokens from their own tables.
"""

from msgspec import Struct

from camshaft.protocol.messages import (
    CompileGrammar,
    GrammarCompiled,
    Ready,
    Sampling,
    Start,
    TokenScore,
)
from camshaft.protocol.ring import RingEnd

# In place of a request's tokens
NOT_FINITE = -1  # the logits held a NaN or an infinity
GRAMMAR_FAILED = -2


class WorkerLinks(Struct):
    """What a worker is started with."""

    rank: int
    steps: RingEnd
    results: RingEnd | None  # for rank 0
    signals: int
    store: int  # an empty file, in which ranks find each other

    def descriptors(self) -> list[int]:
        results = self.results.descriptors() if self.results else []
        return [*self.steps.descriptors(), *results, self.signals, self.store]


class BlockCopy(Struct, array_like=True):
    block: int
    host_block: int
    to_host: bool


class Admission(Struct):
    """A request takes a slot, replacing whatever was there."""

    slot: int
    token_ids: list[int]
    prompt_length: int
    computed: int  # leading tokens whose KV is already in its blocks
    scored: int  # leading tokens that need no prompt logprob
    sampling: Sampling


class Step(Struct, tag=True):
    """One forward pass. Workers apply the admissions, then the new blocks, then run the rows."""

    id: int
    admissions: list[Admission] = []
    # Three columns: block_table[slot, index] = block.
    block_slots: list[int] = []
    block_indexes: list[int] = []
    block_ids: list[int] = []
    # Three columns, a row for each request.
    slots: list[int] = []
    num_tokens: list[int] = []
    num_drafts: list[int] = []
    copies: list[BlockCopy] = []  # made in order, before the rows run


class StepResult(Struct, tag=True):
    id: int
    token_ids: list[list[int]]  # for each row: none in mid-prompt, else 1 + the accepted drafts
    scores: dict[int, list[TokenScore]] = {}  # by row, where asked for
    prompt_scores: dict[int, list[TokenScore]] = {}
    num_drafts: list[int] = []  # really made, which may be fewer than were granted
    seconds: float = 0.0  # all but the next
    draft_seconds: float = 0.0  # spent on drafts beyond each request's first
    interrupted: bool = False  # no row ran, and the rest is empty


ToWorker = Start | Step | CompileGrammar
FromWorker = Ready | StepResult | GrammarCompiled
