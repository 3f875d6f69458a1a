"""What a worker knows about each running request, in tables indexed by slot."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from camshaft.protocol.messages import MAX_TOKEN_LIST, Sampling, Task
from camshaft.protocol.steps import Admission, Step
from camshaft.workers.memory import lazy_zeros
from camshaft.workers.sampling.constraint import Constraint

# One slot's sampling parameters, as a record that compiled samplers can read
SETTINGS = np.dtype(
    [
        ("seed", np.int64),
        ("temperature", np.float64),
        ("top_k", np.int64),
        ("top_p", np.float64),
        ("min_p", np.float64),
        ("presence_penalty", np.float64),
        ("frequency_penalty", np.float64),
        ("repetition_penalty", np.float64),
        ("min_tokens", np.int64),
        ("logprobs", np.int64),
        ("prompt_logprobs", np.int64),
        # The rest aren't copied from `Sampling` by name.
        ("prompt_length", np.int64),
        ("num_biases", np.int64),
        ("num_stop_tokens", np.int64),
    ]
)
_COPIED = (SETTINGS.names or ())[:-3]


PENDING = -1  # in the token table: a token that an uncollected step is still sampling


class Changes(NamedTuple):
    """What has changed since a GPU back end last updated its copies of the tables."""

    admitted: list[int]
    block_slots: list[int]
    block_indexes: list[int]


TaskKind = TypeVar("TaskKind", bound=Task)


@dataclass(slots=True)
class SlotState(Generic[TaskKind]):
    """The task and the progress of the request in one slot."""

    task: TaskKind
    prompt_length: int
    length: int  # tokens known
    computed: int  # tokens whose KV is written
    scored: int  # prompt logprobs are wanted only from this position on
    constraint: Constraint | None = None


class SlotTables:
    """Each slot's tokens, block table and sampling parameters, in arrays that back ends read.

    `states` holds each slot's task and progress, which the runner advances.
    """

    def __init__(
        self,
        num_slots: int,
        max_model_len: int,
        block_size: int,
        groups: int = 1,
        suppressed_tokens: Sequence[int] = (),
    ) -> None:
        self._block_size = block_size
        self.groups = groups
        # Every request gets these biases, in place of any that it has for the same tokens.
        self._bans = dict.fromkeys(suppressed_tokens, -math.inf)
        max_biases = MAX_TOKEN_LIST + len(self._bans)
        self.tokens = lazy_zeros((num_slots, max_model_len + 1), np.int32)
        self.blocks = lazy_zeros((num_slots, -(-max_model_len // block_size) * groups), np.int32)
        self.settings = np.zeros(num_slots, SETTINGS)
        self.bias_tokens = lazy_zeros((num_slots, max_biases), np.int32)
        self.bias_values = lazy_zeros((num_slots, max_biases), np.float32)
        self.stop_tokens = lazy_zeros((num_slots, MAX_TOKEN_LIST), np.int32)
        self.states: dict[int, SlotState[Any]] = {}
        self._watchers: list[Changes] = []

    def watch(self) -> Changes:
        """Return a record to which all later changes are appended. The caller clears it."""
        self._watchers.append(changes := Changes([], [], []))
        return changes

    def apply(self, step: Step) -> None:
        """Take in a step's admissions and new blocks."""
        for admission in step.admissions:
            self.admit(admission)
        self._set_blocks(step.block_slots, step.block_indexes, step.block_ids)

    def admit(self, admission: Admission) -> None:
        slot = admission.slot
        task = admission.task
        if isinstance(task, Sampling):
            if self._bans:
                task = replace(task, logit_bias=task.logit_bias | self._bans)
            self._set_sampling(slot, task, admission.prompt_length)
        self.tokens[slot, : len(admission.token_ids)] = admission.token_ids
        self.states[slot] = SlotState(
            task,
            prompt_length=admission.prompt_length,
            length=len(admission.token_ids),
            computed=admission.computed,
            scored=admission.scored,
        )
        for changes in self._watchers:
            changes.admitted.append(slot)

    def kv_places(self, slots: Any, positions: NDArray[Any], group: int) -> NDArray[np.int32]:
        """Each position's block times the block size, plus its offset: vLLM's slot mapping."""
        logical, offsets = np.divmod(positions, self._block_size)
        blocks = self.blocks[slots, logical * self.groups + group]
        return np.asarray(blocks * self._block_size + offsets, np.int32)

    def assign_scratch_blocks(self, slots: list[int], num_tokens: list[int]) -> None:
        """Give each slot blocks for one step, counting from block 0 again every time.

        This is for an encoder, whose KV nothing reads after the step.
        """
        owners: list[int] = []
        indexes: list[int] = []
        for slot, tokens in zip(slots, num_tokens, strict=True):
            blocks = -(-tokens // self._block_size)
            owners += [slot] * blocks
            indexes += range(blocks)
        self._set_blocks(owners, indexes, list(range(len(owners))))

    def _set_blocks(self, slots: list[int], indexes: list[int], blocks: list[int]) -> None:
        if not blocks:
            return
        self.blocks[slots, indexes] = blocks
        for changes in self._watchers:
            changes.block_slots.extend(slots)
            changes.block_indexes.extend(indexes)

    def _set_sampling(self, slot: int, sampling: Sampling, prompt_length: int) -> None:
        biases = sampling.logit_bias
        stops = sampling.stop_token_ids
        self.bias_tokens[slot, : len(biases)] = list(biases)
        self.bias_values[slot, : len(biases)] = list(biases.values())
        self.stop_tokens[slot, : len(stops)] = stops
        copied = (getattr(sampling, name) for name in _COPIED)
        self.settings[slot] = (*copied, prompt_length, len(biases), len(stops))
