"""The part of running a step that generation and pooling share."""

import time
from abc import ABC, abstractmethod
from typing import Any, Generic, NamedTuple, TypeVar

from camshaft.protocol.messages import Drafting, Ready, Start
from camshaft.protocol.steps import Step, StepResult
from camshaft.protocol.weight_memory import check_weights_fit, weight_bytes_by_rank
from camshaft.workers import capacity
from camshaft.workers.backends.batch import Batch, Finished, Launched
from camshaft.workers.drafters import create_drafter
from camshaft.workers.drafters.interface import Proposal
from camshaft.workers.interruptions import Interruptions
from camshaft.workers.loading import load_backend
from camshaft.workers.ranks.communicator import Communicator
from camshaft.workers.sampling.grammars import Grammars
from camshaft.workers.slots import SlotState, SlotTables

Outputs = TypeVar("Outputs")


class RunningStep(NamedTuple, Generic[Outputs]):
    """A step that has been launched and not yet collected."""

    step: Step
    states: list[SlotState[Any]]  # kept here, since a later step may give a slot to another request
    targets: list[list[int]]  # for each request, the positions that are scored or sampled
    drafts: Proposal
    launched: Launched[Outputs]
    started: float
    has_masks: bool


class Runner(ABC, Generic[Outputs]):
    """Loads the models and sizes the caches, and then launches and collects steps."""

    def __init__(self, start: Start, signals: memoryview, communicator: Communicator) -> None:
        config = start.config
        self._start = start
        self.grammars = Grammars(start)
        self.interruptions = Interruptions(signals, communicator)
        self._last_finish = 0.0
        if start.is_restart and config.device == "cpu":  # or the kernel may kill other programs
            check_weights_fit(config, weight_bytes_by_rank(start))
        communicator.minimum(0)  # a barrier: no rank loads until all have checked the free memory
        self.backend = load_backend(start, start.model, communicator)
        self._drafter = drafter = create_drafter(start, communicator)
        self._backends = [self.backend, *(drafter.backends if drafter else ())]

        steps_in_flight = config.steps_in_flight or self.backend.steps_in_flight
        size = self._size_caches(communicator, steps_in_flight)
        self.tables = SlotTables(
            config.max_num_seqs,
            size.max_model_len,
            config.block_size,
            size.groups.count,
            start.suppressed_token_ids,
        )
        for backend in self._backends:
            backend.prepare(self.tables, size)

        drafting = Drafting(self.backend.max_drafts, drafter.extra_rows if drafter else 0)
        self.ready = Ready(
            num_blocks=size.blocks,
            max_model_len=size.max_model_len,
            steps_in_flight=steps_in_flight,
            drafting=drafting,
            num_host_blocks=size.host_blocks,
            is_interruptible=self.backend.is_interruptible,
            numbers=self.backend.describe_numbers(),
            groups=size.groups,
            expert_share=start.model.shape.expert_share,
        )

    def _size_caches(self, communicator: Communicator, steps_in_flight: int) -> capacity.CacheSize:
        """Size the caches alike on all ranks, by the least memory and the largest need."""
        backends = self._backends
        token_bytes = sum(each.layout.token_size * each.kv_unit_bytes for each in backends)
        state_bytes = sum(4 * each.layout.state_size for each in backends)
        needs = capacity.Needs(
            self.backend.cache_groups,
            communicator.maximum(token_bytes),
            communicator.maximum(state_bytes),
        )
        local = min(each.measure_memory() for each in backends)
        memory = capacity.Memory(*map(communicator.minimum, local))
        size = capacity.size_caches(self._start, needs, memory, steps_in_flight)
        host_blocks = capacity.size_host_tier(self._start, needs.token_bytes)
        return size._replace(host_blocks=communicator.minimum(host_blocks))

    def can_run_ahead_of(self, running: RunningStep[Outputs]) -> bool:
        """Whether the next step can be laid out without knowing what this one samples."""
        return self.backend.is_asynchronous and not self._drafter and not running.has_masks

    def launch(self, step: Step) -> RunningStep[Outputs]:
        started = time.perf_counter()
        drafts = Proposal(step.num_drafts)
        self.tables.apply(step)
        for backend in self._backends:
            backend.copy_blocks(step.copies)
        if self._drafter:
            drafts = self._drafter.propose(step, self.tables, self.interruptions)
        states = [self.tables.states[slot] for slot in step.slots]
        batch, targets = self._build_batch(step, states, drafts.counts)
        launched = Finished(None) if batch.is_interrupted() else self._launch(batch)
        if not isinstance(launched, Finished) or launched.result is not None:
            self._advance(step, states, drafts.counts)
        return RunningStep(step, states, targets, drafts, launched, started, bool(batch.masks))

    def collect(self, running: RunningStep[Outputs]) -> StepResult:
        outputs = running.launched.wait()
        drafts = running.drafts
        if outputs is None:
            return StepResult(running.step.id, [], interrupted=True)
        result = self._record(running, outputs)
        result.num_drafts = drafts.counts
        result.draft_seconds = drafts.seconds
        began = max(running.started, self._last_finish)
        self._last_finish = time.perf_counter()
        result.seconds = self._last_finish - began - drafts.seconds
        return result

    @abstractmethod
    def _build_batch(
        self, step: Step, states: list[SlotState[Any]], num_drafts: list[int]
    ) -> tuple[Batch, list[list[int]]]:
        """Return the batch and `RunningStep.targets`."""

    @abstractmethod
    def _launch(self, batch: Batch) -> Launched[Outputs]: ...

    @abstractmethod
    def _record(self, running: RunningStep[Outputs], outputs: Outputs, /) -> StepResult: ...

    @abstractmethod
    def _advance(self, step: Step, states: list[SlotState[Any]], num_drafts: list[int]) -> None:
        """Advance each slot by what is certain before the step's outputs are known."""
