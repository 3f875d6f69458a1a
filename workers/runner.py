"""Turns a step into a batch for the back end, and its samples into a result."""

import time
from typing import NamedTuple

import numpy as np

from camshaft.protocol.messages import NO_LOGPROBS, Drafting, Ready, Start, TokenScore
from camshaft.protocol.steps import GRAMMAR_FAILED, NOT_FINITE, Step, StepResult
from camshaft.workers import capacity
from camshaft.workers.backends.batch import Batch, Finished, Launched, Samples
from camshaft.workers.backends.batch_builder import BatchBuilder, find_state_uses
from camshaft.workers.drafters import create_drafter
from camshaft.workers.drafters.interface import Proposal
from camshaft.workers.loading import load_backend
from camshaft.workers.ranks.group import Group
from camshaft.workers.sampling.constraint import Constraint
from camshaft.workers.sampling.grammars import Grammars
from camshaft.workers.slots import PENDING, SlotState, SlotTables


class RunningStep(NamedTuple):
    step: Step
    states: list[SlotState]  # for each request, since a later step may give its slot to another
    targets: list[list[int]]  # for each request, the positions that are scored or sampled
    drafts: Proposal
    launched: Launched
    started: float
    has_masks: bool

    def is_done(self) -> bool:
        return self.launched.is_done()


class Runner:
    def __init__(self, start: Start, signals: memoryview, group: Group) -> None:
        config, self._start, self.grammars = start.config, start, Grammars(start)
        self._signals, self._last_finish = np.frombuffer(signals, np.int64), 0.0
        capacity.check_weights_fit(start)
        group.minimum(0)  # a barrier: no rank loads until all have checked the free memory
        self.backend = load_backend(start, start.model, group)
        self._drafter = drafter = create_drafter(start, group)
        self._backends = [self.backend, *(drafter.backends if drafter else ())]

        depth = config.steps_in_flight or self.backend.steps_in_flight
        size = self._size_caches(group, depth)
        self.tables = SlotTables(
            config.max_num_seqs, size.max_model_len, config.block_size, size.groups.count
        )
        for backend in self._backends:
            backend.prepare(self.tables, size)

        drafting = Drafting()
        if drafter and config.speculative_config:
            drafter.prepare(self.tables)
            drafting = Drafting(
                config.speculative_config.num_speculative_tokens, drafter.extra_rows
            )
        interruptible, numbers = self.backend.is_interruptible, self.backend.describe_numbers()
        self.ready = Ready(
            *(size.blocks, size.max_model_len, depth, drafting, size.host_blocks),
            *(interruptible, numbers, size.groups, start.model.shape.expert_share),
        )

    def _size_caches(self, group: Group, depth: int) -> capacity.CacheSize:
        """Ranks must agree on block numbers, so all go by the least memory and largest share."""
        backends = self._backends
        token_bytes = sum(each.layout.token_size * each.kv_unit_bytes for each in backends)
        state_bytes = sum(4 * each.layout.state_size for each in backends)
        needs = capacity.Needs(
            self.backend.cache_groups, -group.minimum(-token_bytes), -group.minimum(-state_bytes)
        )
        memory = capacity.Memory(*map(group.minimum, min(b.measure_memory() for b in backends)))
        size = capacity.size_caches(self._start, needs, memory, depth)
        host_blocks = capacity.size_host_tier(self._start, needs.token_bytes)
        return size._replace(host_blocks=group.minimum(host_blocks))

    def can_run_ahead_of(self, running: RunningStep) -> bool:
        """Whether the next step can be laid out without knowing what this one samples."""
        return self.backend.is_asynchronous and not self._drafter and not running.has_masks

    def launch(self, step: Step) -> RunningStep:
        started, drafts = time.perf_counter(), Proposal(step.num_drafts)
        self.tables.apply(step)
        for backend in self._backends:
            backend.copy_blocks(step.copies)
        if self._drafter:
            drafts = self._drafter.propose(step, self._signals)
        states = [self.tables.states[slot] for slot in step.slots]
        batch, targets = self._build_batch(step, states, drafts.counts)
        launched = Finished(None) if batch.is_interrupted() else self.backend.launch(batch)
        if not isinstance(launched, Finished) or launched.samples:
            self._advance(step, states, drafts.counts)
        return RunningStep(step, states, targets, drafts, launched, started, bool(batch.masks))

    def collect(self, running: RunningStep) -> StepResult:
        samples, drafts = running.launched.wait(), running.drafts
        if samples is None:
            return StepResult(running.step.id, [], interrupted=True)
        result = self._record(running, samples)
        result.num_drafts, result.draft_seconds = drafts.counts, drafts.seconds
        began, self._last_finish = max(running.started, self._last_finish), time.perf_counter()
        result.seconds = self._last_finish - began - drafts.seconds
        return result

    def _build_batch(
        self, step: Step, states: list[SlotState], num_drafts: list[int]
    ) -> tuple[Batch, list[list[int]]]:
        """Lowers `num_drafts` where a grammar rules a draft out."""
        batch, all_targets = BatchBuilder(step.id, self._signals), []
        state_uses = find_state_uses(step)
        for row, (slot, state) in enumerate(zip(step.slots, states, strict=True)):
            first, end, masks = state.computed, state.computed + step.num_tokens[row], []
            targets = list(range(max(first + 1, state.scored), min(end + 1, state.prompt_length)))
            if end == state.length:
                # Masks take time, so an interrupted step stops making them.
                if (constraint := self._constraint(state, batch)) and not batch.is_interrupted():
                    masks = constraint.masks(self.tables.tokens[slot], end, num_drafts[row])
                    num_drafts[row] = len(masks) - 1
                targets += range(end, end + num_drafts[row] + 1)
            batch.add(slot, first, end + num_drafts[row], targets, masks)
            if state_use := state_uses[row]:
                batch.add_states(state_use, first_draft=end)
            all_targets.append(targets)
        return batch.build(), all_targets

    def _constraint(self, state: SlotState, batch: BatchBuilder) -> Constraint | None:
        """None if the request needs none, or the step is interrupted while its grammar compiles."""
        sampling, matcher = state.sampling, None
        if state.constraint or not sampling.needs_masks:
            return state.constraint
        if sampling.grammar and not (
            matcher := self.grammars.new_matcher(sampling.grammar, batch.is_interrupted)
        ):
            return None
        eos, vocab_size = self._start.eos_token_ids, self._start.model.shape.vocab_size
        state.constraint = Constraint(sampling, matcher, state.prompt_length, eos, vocab_size)
        return state.constraint

    def _advance(self, step: Step, states: list[SlotState], num_drafts: list[int]) -> None:
        """Advance each slot by what is certain before the samples are known.

        That is its computed tokens, and one sampled token if it has caught up. Accepted drafts are
        added in `_record`.
        """
        rows = zip(step.slots, states, step.num_tokens, num_drafts, strict=True)
        for slot, state, count, drafts in rows:
            state.computed += count
            if state.computed == state.length:
                self.tables.tokens[slot, state.length + drafts] = PENDING
                state.length += 1

    def _record(self, running: RunningStep, samples: Samples) -> StepResult:
        result, tokens, first = StepResult(running.step.id, []), samples.tokens.tolist(), 0
        rows = zip(running.step.slots, running.states, running.targets, strict=True)
        for row, (slot, state, targets) in enumerate(rows):
            table, sampled, is_finite = self.tables.tokens[slot], [], True
            for index, position in enumerate(targets, first):
                token, is_prompt = tokens[index], position < state.prompt_length
                is_finite &= token != NOT_FINITE
                wanted = state.sampling.prompt_logprobs if is_prompt else state.sampling.logprobs
                if wanted != NO_LOGPROBS and is_finite:
                    scores = result.prompt_scores if is_prompt else result.scores
                    scores.setdefault(row, []).append(_score(samples, index, wanted))
                if is_prompt:
                    continue
                sampled.append(token)
                if position == targets[-1] or table[position] != token:  # no draft, or a wrong one
                    if self.tables.states[slot] is state:
                        table[position] = max(token, 0)  # a later step may read it, even after NaN
                    break
                state.computed += 1
                state.length += 1
            if state.constraint and state.constraint.has_failed:
                sampled = [GRAMMAR_FAILED]
            result.token_ids.append(sampled if is_finite else [NOT_FINITE])
            first += len(targets)
        return result


def _score(samples: Samples, index: int, alternatives: int) -> TokenScore:
    return TokenScore(
        float(samples.logprobs[index]),
        int(samples.ranks[index]),
        samples.top_tokens[index, :alternatives].tolist(),
        samples.top_logprobs[index, :alternatives].tolist(),
    )
