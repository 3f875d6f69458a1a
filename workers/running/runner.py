"""The part of running a step that generation and pooling share."""

import logging
import time
from abc import ABC, abstractmethod
from functools import partial
from typing import Any, NamedTuple

from camshaft.protocol.messages import DiskCache, Drafting, Ready, Start
from camshaft.protocol.steps import Step, StepResult
from camshaft.protocol.weight_memory import check_weights_fit, weight_bytes_by_rank
from camshaft.system.machine import kv_folder
from camshaft.workers import capacity
from camshaft.workers.backends.batch import Finished, Launched, Samples
from camshaft.workers.backends.batch_builder import BatchBuilder
from camshaft.workers.disk.identity import Stamp, identify, stamp_weights
from camshaft.workers.disk.thread import DiskThread
from camshaft.workers.drafters import create_drafter
from camshaft.workers.interruptions import Interruptions
from camshaft.workers.loading import load_backend
from camshaft.workers.ranks.communicator import Communicator
from camshaft.workers.running.adapters import Adapters
from camshaft.workers.running.pictures import Pictures
from camshaft.workers.sampling.grammars import Grammars
from camshaft.workers.slots import PENDING, SlotState, SlotTables

logger = logging.getLogger(__name__)


class RunningStep(NamedTuple):
    """A step that has been launched and not yet collected."""

    step: Step  # its `num_drafts` are those that were really made
    states: list[SlotState[Any]]  # kept here, since a later step may give a slot to another request
    targets: list[list[int]]  # for each request, the positions that are scored or sampled
    draft_seconds: float
    launched: Launched[Any]  # gives `Samples`, or `Vectors` if the model has a pooler
    started: float
    has_masks: bool
    has_encoded_picture: bool = False


class Runner(ABC):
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
        weights = (
            stamp_weights(start) if config.kv_disk_bytes and config.load_format != "dummy" else []
        )
        self.backend = load_backend(start, start.model, communicator)
        self.adapters = Adapters(self.backend)
        self._drafter = create_drafter(start, communicator)
        self._backends = [self.backend, *self._drafter.backends]
        self._pictures = Pictures(start, communicator) if start.tower else None
        for backend in self._backends:
            backend.warm_up(partial(identify, start, [], [backend]))
        if self._pictures:
            self._pictures.encoder.backend.adopt_checks(self.backend)

        steps_in_flight = config.steps_in_flight or self.backend.steps_in_flight
        size = self._size_caches(steps_in_flight)
        self.tables = SlotTables(
            config.max_num_seqs,
            size.max_model_len,
            config.block_size,
            size.groups.count,
            start.suppressed_token_ids,
        )
        for backend in self._backends:
            backend.prepare(self.tables, size)
        self.disk = self._open_disk(weights)

        self.ready = Ready(
            num_blocks=size.blocks,
            max_model_len=size.max_model_len,
            steps_in_flight=steps_in_flight,
            drafting=Drafting(
                config.max_drafts, self._drafter.extra_rows, self._drafter.makes_offers
            ),
            num_host_blocks=size.host_blocks,
            is_interruptible=self.backend.is_interruptible,
            numbers=self.backend.describe_numbers(),
            groups=size.groups,
            expert_share=start.model.shape.expert_share,
            disk=self.disk.sizes if self.disk else DiskCache(),
            block_bytes=config.tensor_parallel_size
            * sum(each.block_bytes(is_state=False) for each in self._backends),
            graphs=self.backend.graphs,
            weight_bytes=weight_bytes_by_rank(start)[0] * config.tensor_parallel_size or 1,
            spare_bytes=self._measure_spare_bytes(size),
        )

    def _measure_spare_bytes(self, size: capacity.CacheSize) -> int:
        """Half of the memory that is left once the caches are full, which adapters may take."""
        free = min(each.measure_memory().free for each in self._backends)
        if self._start.config.device == "cpu":  # where the caches take memory only as they fill
            for each in self._backends:
                free -= size.blocks * each.block_bytes(is_state=False)
                free -= size.groups.num_states * each.block_bytes(is_state=True)
        communicator = self.backend.communicator
        return max(communicator.minimum(free), 0) * communicator.size // 2

    def _open_disk(self, weights: list[Stamp]) -> DiskThread | None:
        """Returns None if the disk is off, the weights are dummies, or nothing would be reused."""
        start = self._start
        if not weights or not start.config.enable_prefix_caching or start.model.shape.is_encoder:
            return None
        try:
            folder = kv_folder()
        except RuntimeError:
            logger.warning("There is no home folder, so no KV is kept. Set CAMSHAFT_KV_DIR.")
            return None
        return DiskThread(folder, identify(start, weights, self._backends), self._backends)

    def _size_caches(self, steps_in_flight: int) -> capacity.CacheSize:
        """Size the caches alike on all ranks, by the least memory and the largest need."""
        backends = self._backends
        communicator = self.backend.communicator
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

    def can_run_ahead_of(self, running: RunningStep) -> bool:
        """Whether the next step can be laid out without knowing what this one samples."""
        return self.backend.is_asynchronous and not (self.backend.max_drafts or running.has_masks)

    def launch(self, step: Step) -> RunningStep:
        started = time.perf_counter()
        if self.disk and step.cancelled_transfer:
            self.disk.cancel(step.cancelled_transfer)
        if step.retired_blocks:
            for backend in self._backends:
                backend.retire_blocks(step.retired_blocks)
            return RunningStep(step, [], [], 0.0, Finished(None), started, has_masks=False)
        self.tables.apply(step)
        for backend in self._backends:
            backend.copy_blocks(step.copies)
        has_encoded_picture = False
        if pictures := self._pictures:
            pictures.admit(step, self.tables)
            has_encoded_picture = pictures.encode(
                step, self.interruptions, self.backend.while_waiting
            )
            started = time.perf_counter()
        draft_seconds = self._drafter.propose(step, self.tables, self.interruptions)
        states = [self.tables.states[slot] for slot in step.slots]
        builder = BatchBuilder(step, self.interruptions)
        targets = self._add_rows(builder, step)
        batch = builder.build()
        batch.adapters = self.adapters.for_step(step)
        if pictures:
            pictures.add_to(batch)
        launched: Launched[Any]
        if batch.is_interrupted():
            launched = Finished(None)
        elif not step.slots:
            launched = Finished(Samples.allocate(0, 0))
        elif self.backend.shape.pooler:
            launched = self.backend.launch_pooling(batch)
        else:
            launched = self.backend.launch(batch)
        if not isinstance(launched, Finished) or launched.result is not None:
            self._advance(step)
        return RunningStep(
            step,
            states,
            targets,
            draft_seconds,
            launched,
            started,
            bool(batch.masks),
            has_encoded_picture,
        )

    def collect(self, running: RunningStep) -> StepResult:
        outputs = running.launched.wait()
        if outputs is None:
            return StepResult(running.step.id, [], interrupted=True)
        result = self._record(running, outputs)
        result.num_drafts = running.step.num_drafts
        result.draft_seconds = running.draft_seconds
        result.has_encoded_picture = running.has_encoded_picture
        for index, slot in enumerate(running.step.slots if self._drafter.makes_offers else ()):
            if result.token_ids[index] and (drafts := self._drafter.offer(slot, self.tables)):
                result.offered_drafts[index] = drafts
        began = max(running.started, self._last_finish)
        self._last_finish = time.perf_counter()
        result.seconds = self._last_finish - began - running.draft_seconds
        return result

    def _advance(self, step: Step) -> None:
        """Advance each slot by what is certain before the step's outputs are known.

        That is its computed tokens, and one output if it has caught up, but no accepted drafts.
        """
        for slot, count, drafts in zip(step.slots, step.num_tokens, step.num_drafts, strict=True):
            state = self.tables.states[slot]
            state.computed += count
            if state.computed == state.length:
                self.tables.tokens[slot, state.length + drafts] = PENDING
                state.length += 1

    @abstractmethod
    def _add_rows(self, batch: BatchBuilder, step: Step) -> list[list[int]]:
        """Add the step's rows to the batch, and return `RunningStep.targets`."""

    @abstractmethod
    def _record(self, running: RunningStep, outputs: Any, /) -> StepResult: ...
