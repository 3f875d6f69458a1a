"""Made-up steps, with which the back end compiles, profiles and checks itself before it serves."""

from collections.abc import Sequence
from itertools import count

import numpy as np
from msgspec.structs import replace

from camshaft.protocol.cache_groups import NO_BLOCK
from camshaft.protocol.messages import Sampling
from camshaft.protocol.steps import Admission, Snapshot, Step
from camshaft.workers.backends.batch import Batch
from camshaft.workers.backends.batch_builder import BatchBuilder
from camshaft.workers.backends.cuda.steps import CudaSteps
from camshaft.workers.backends.cuda.tiles import MANY_ROWS
from camshaft.workers.backends.reference import LOGIT_ROWS
from camshaft.workers.capacity import CacheSize
from camshaft.workers.slots import SlotTables

_LONG_PROMPT = 1024  # enough for the tall tiles of a layer with 512 experts
_STATES_TO_CHECK = 7


def largest_steps(backend: CudaSteps) -> list[Batch]:
    """Steps that take the most memory, and that launch every variant of the kernels between them.

    All their requests share one block and one state, so the results mean nothing.
    """
    config = backend.config
    rows = config.max_num_batched_tokens
    length = min(rows, backend.shape.max_position_embeddings)
    costly = Sampling(temperature=1.0, top_p=0.9, repetition_penalty=1.1, logprobs=1)
    tables = _allocate(backend, config.max_num_seqs, length, blocks=1, states=1)
    slots = list(range(config.max_num_seqs))
    step = Step(1, [Admission(slot, [0], 1, 0, 1, costly) for slot in slots], slots=slots)
    step.source_states = step.target_states = [0] * len(slots)
    tables.apply(step)
    long_prompts = [length] * min(rows // length, len(slots))
    many_decodes = [1] * min(len(slots), rows)
    return [
        _build(backend, step, [(0, tokens, 0) for tokens in counts], LOGIT_ROWS)
        for counts in (long_prompts, [min(length, MANY_ROWS)], many_decodes, [1])
    ]


def conversation(backend: CudaSteps) -> list[Batch]:
    """Two requests' steps: their prompts, a chunk beside a decode with drafts, and two decodes.

    Each step reads the KV and the states that the one before has written, and the last one goes
    on from a snapshot and from an accepted draft. Any of them can be run again.
    """
    drafts = min(backend.max_drafts, 2)
    length = min(_LONG_PROMPT, backend.shape.max_position_embeddings)
    prompt = max(length - 4, 1)
    chunk = min(37, length // 2)
    blocks = -(-length // backend.config.block_size) * backend.cache_groups.count
    tables = _allocate(backend, 2, length, 2 * blocks, _STATES_TO_CHECK)
    random = np.random.default_rng(0)
    tokens = random.integers(0, backend.shape.vocab_size, (2, length)).tolist()
    tables.apply(
        Step(
            0,
            [Admission(slot, tokens[slot], length, 0, 1, Sampling()) for slot in range(2)],
            block_slots=[0] * blocks + [1] * blocks,
            block_indexes=[*range(blocks)] * 2,
            block_ids=random.permutation(2 * blocks).tolist(),
        )
    )
    steps = [
        ([(0, prompt, 0), (0, 1, 0)], [NO_BLOCK, NO_BLOCK], []),
        ([(prompt, prompt + 1, drafts), (1, chunk + 1, 0)], [0, 1], [Snapshot(1, chunk, 6)]),
        (
            [(prompt + 1 + bool(drafts), prompt + 2 + bool(drafts), 0), (chunk, chunk + 1, 0)],
            [2, 6],
            [],
        ),
    ]
    states = count()
    return [
        _build(
            backend,
            Step(
                1,
                slots=[0, 1],
                source_states=sources,
                target_states=[next(states), next(states)],
                snapshots=snapshots,
            ),
            spans,
            outputs=2 * MANY_ROWS,
        )
        for spans, sources, snapshots in steps
    ]


def _allocate(backend: CudaSteps, slots: int, length: int, blocks: int, states: int) -> SlotTables:
    groups = backend.cache_groups
    tables = SlotTables(slots, length, backend.config.block_size, groups.count)
    backend.allocate(tables, CacheSize(blocks, length, replace(groups, num_states=states)))
    return tables


def _build(
    backend: CudaSteps, step: Step, spans: Sequence[tuple[int, int, int]], outputs: int
) -> Batch:
    """A span is a slot's first position, the end of its tokens, and its drafts."""
    batch = BatchBuilder(step)
    for slot, (first, end, drafts) in enumerate(spans):
        if backend.shape.is_encoder:
            batch.add_encoded(slot, end - first, 0, second_segment=None)
        else:
            first_target = end if backend.shape.pooler else max(first + 1, end + 1 - outputs)
            batch.add(slot, first, end, range(first_target, end + drafts + 1), drafts)
    return batch.build()
