"""Messages between the engine core and the workers, sent as msgpack over the ring.

A request is sent once, when it takes a slot. After that a step names only the slot and a number of
tokens: workers track each slot's position, and read its tokens from their own tables.
"""

from msgspec import Struct

from camshaft.protocol.messages import (
    Adapter,
    CompileGrammar,
    GrammarCompiled,
    Picture,
    Ready,
    SetEos,
    Start,
    Task,
    TokenScore,
)

# Error codes that a result holds in place of a request's sampled tokens
NOT_FINITE = -1  # the logits held a NaN or an infinity
GRAMMAR_FAILED = -2


class BlockCopy(Struct, array_like=True):
    """An order to copy one KV block from the GPU to the host tier, or back."""

    block: int
    host_block: int
    to_host: bool


class Snapshot(Struct, array_like=True):
    """A copy of a request's recurrent state, for the prefix cache."""

    request: int  # the request's index in the step
    tokens: int  # taken after this many tokens, unless the request's rows end before that
    state: int


class Admission(Struct):
    """Puts a request into a slot, replacing whatever was there."""

    slot: int
    token_ids: list[int]
    prompt_length: int
    computed: int  # leading tokens whose KV is already in its blocks
    scored: int  # prompt logprobs are wanted only from this position on
    task: Task
    pictures: list[Picture] = []  # without their pixels
    adapter: bytes = b""  # the digest of one that has been loaded


class TowerWork(Struct):
    """An order to go on encoding one of a request's pictures. Workers track how far it has got."""

    slot: int
    digest: bytes
    pixels: bytes  # the next of them, until all have been sent
    seconds: float  # stop after about this long


class Step(Struct, tag=True):
    """One forward pass. Workers apply the admissions, then the new blocks, then run the rows."""

    id: int
    admissions: list[Admission] = []
    # Three columns: block_table[slot, index] = block. See `cache_groups`.
    block_slots: list[int] = []
    block_indexes: list[int] = []
    block_ids: list[int] = []
    # Three columns, indexed by request: its slot, its tokens to compute, and its drafts.
    slots: list[int] = []
    num_tokens: list[int] = []
    num_drafts: list[int] = []
    copies: list[BlockCopy] = []  # made in order, before the rows run
    # For a model with recurrent layers, the state that each request reads and the one it writes.
    # They always differ, so an interrupted step spoils nothing.
    source_states: list[int] = []
    target_states: list[int] = []
    snapshots: list[Snapshot] = []
    cancelled_transfer: int = 0  # a transfer that must leave the caches alone from now on
    retired_blocks: list[int] = []  # their memory goes back to the system. Such a step has no rows
    is_eager: bool = False  # it is long: use no CUDA graph, so that it can be interrupted
    tower_work: TowerWork | None = None  # done before the rows, of which there may be none


class StepResult(Struct, tag=True):
    id: int
    # For each request, its accepted drafts and one more token. Empty in mid-prefill and if it pools
    token_ids: list[list[int]]
    scores: dict[int, list[TokenScore]] = {}  # by index in the step, where logprobs were asked for
    prompt_scores: dict[int, list[TokenScore]] = {}
    num_drafts: list[int] = []  # the drafter may make fewer than the step allowed
    seconds: float = 0.0  # the step's time, without draft_seconds and the tower's
    draft_seconds: float = 0.0  # the drafter's time for each request's second and later drafts
    vectors: dict[int, bytes] = {}  # by index in the step, where a `Pooling` task has finished
    offered_drafts: dict[int, int] = {}  # by index in the step: see `Drafting.makes_offers`
    has_encoded_picture: bool = False  # the step's `tower_work` has finished its picture
    interrupted: bool = False  # the step was dropped, and the other fields are empty


class LoadAdapter(Struct, tag=True):
    """Workers load it on another thread, while steps go on, and answer with `AdapterLoaded`."""

    adapter: Adapter


class DropAdapter(Struct, tag=True):
    """It takes effect after the steps that were sent before it."""

    digest: bytes


class AdapterLoaded(Struct, tag=True):
    digest: bytes
    has_failed: bool = False


ToWorker = Start | SetEos | Step | CompileGrammar | LoadAdapter | DropAdapter
FromWorker = Ready | StepResult | GrammarCompiled | AdapterLoaded
