"""Turns a step into a batch for the back end, and its samples into a result."""

import time

import numpy as np

from camshaft.messages import NO_LOGPROBS, Drafting, Ready, Start, TokenScore
from camshaft.steps import NOT_FINITE, Step, StepResult
from camshaft.workers import capacity
from camshaft.workers.backends import create_backend
from camshaft.workers.backends.interface import Batch, Samples
from camshaft.workers.batches import BatchBuilder
from camshaft.workers.checkpoint import Checkpoint
from camshaft.workers.drafters import create_drafter
from camshaft.workers.drafters.interface import Proposal
from camshaft.workers.models import load_model
from camshaft.workers.slots import SlotTables


class Runner:
    def __init__(self, start: Start, interrupts: memoryview) -> None:
        config, shape = start.config, start.model.shape
        self._interrupts = np.frombuffer(interrupts, np.int64)
        capacity.check_weights_fit(start)
        self.backend = backend = create_backend(config, shape)
        model = load_model(shape, Checkpoint(start.model.weight_files, config.dtype), backend)
        self._drafter = drafter = create_drafter(start)

        token_bytes = backend.kv_bytes_per_token + (drafter.kv_bytes_per_token if drafter else 0)
        blocks, length = capacity.size_cache(
            config, shape, token_bytes, capacity.available_memory()
        )
        self.ready = Ready(blocks, length, config.steps_in_flight or backend.steps_in_flight)
        self.tables = SlotTables(config.max_num_seqs, length, config.block_size)
        backend.prepare(model, self.tables, blocks)
        if drafter and config.speculative_config:
            drafter.prepare(self.tables, blocks)
            most = config.speculative_config.num_speculative_tokens
            self.ready.drafting = Drafting(most, drafter.extra_rows)

    def run(self, step: Step) -> StepResult:
        started = time.perf_counter()
        for admission in step.admissions:
            self.tables.admit(admission)
            if self._drafter:
                self._drafter.admit(admission.slot)
        if step.block_ids:
            self.tables.blocks[step.block_slots, step.block_indexes] = step.block_ids

        drafts = Proposal(step.num_drafts)
        if self._drafter:
            drafts = self._drafter.propose(step, self._interrupts)
        batch, targets = self._build_batch(step, drafts.counts)
        samples = None if batch.is_interrupted() else self.backend.run(batch)
        if samples is None:
            return StepResult(step.id, [], interrupted=True)
        result = self._record(step, targets, samples)
        result.num_drafts, result.draft_seconds = drafts.counts, drafts.seconds
        result.seconds = time.perf_counter() - started - drafts.seconds
        return result

    def _build_batch(self, step: Step, num_drafts: list[int]) -> tuple[Batch, list[list[int]]]:
        """Also returns, for each request, the positions of the tokens to score or sample."""
        batch, all_targets = BatchBuilder(step.id, self._interrupts), []
        for slot, count, drafts in zip(step.slots, step.num_tokens, num_drafts, strict=True):
            state = self.tables.progress[slot]
            first, end = state.computed, state.computed + count
            targets = list(range(max(first + 1, state.scored), min(end + 1, state.prompt_length)))
            if end == state.length:
                targets += range(end, end + drafts + 1)
            batch.add(slot, first, end + drafts, targets)
            all_targets.append(targets)
        return batch.build(), all_targets

    def _record(self, step: Step, all_targets: list[list[int]], samples: Samples) -> StepResult:
        result, tokens, first = StepResult(step.id, []), samples.tokens.tolist(), 0
        rows = zip(step.slots, step.num_tokens, all_targets, strict=True)
        for row, (slot, count, targets) in enumerate(rows):
            state, table = self.tables.progress[slot], self.tables.tokens[slot]
            sampled, is_finite = [], True
            for index, position in enumerate(targets, first):
                token, is_prompt = tokens[index], position < state.prompt_length
                is_finite &= token != NOT_FINITE
                wanted = state.sampling.prompt_logprobs if is_prompt else state.sampling.logprobs
                if wanted != NO_LOGPROBS and is_finite:
                    scores = result.prompt_scores if is_prompt else result.scores
                    scores.setdefault(row, []).append(_score(samples, index, wanted))
                if not is_prompt:
                    sampled.append(token)
                    if table[position] != token:  # a draft counts only if it is this very token
                        # A step that is on its way may still read the slot, even after a NaN.
                        table[position] = max(token, 0)
                        break
            state.computed += count + max(len(sampled) - 1, 0)
            state.length += len(sampled)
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
