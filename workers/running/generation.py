"""Runs steps that sample tokens, with their masks, drafts and logprobs."""

from camshaft.protocol.messages import NO_LOGPROBS, Sampling, TokenScore
from camshaft.protocol.steps import GRAMMAR_FAILED, NOT_FINITE, Step, StepResult
from camshaft.workers.backends.batch import Batch, Launched, Samples
from camshaft.workers.backends.batch_builder import BatchBuilder, find_state_uses
from camshaft.workers.running.runner import Runner, RunningStep
from camshaft.workers.sampling.constraint import Constraint
from camshaft.workers.slots import PENDING, SlotState


class GenerationRunner(Runner[Samples]):
    def _build_batch(
        self, step: Step, states: list[SlotState[Sampling]], num_drafts: list[int]
    ) -> tuple[Batch, list[list[int]]]:
        """Build the batch, and lower `num_drafts` in place where a grammar rules a draft out."""
        batch = BatchBuilder(step.id, self.interruptions)
        all_targets = []
        state_uses = find_state_uses(step)
        for row, (slot, state) in enumerate(zip(step.slots, states, strict=True)):
            first = state.computed
            end = state.computed + step.num_tokens[row]
            masks = []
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

    def _constraint(self, state: SlotState[Sampling], batch: BatchBuilder) -> Constraint | None:
        """Get or create a request's `Constraint`.

        Returns None if it needs none, or if the step is interrupted while its grammar compiles.
        """
        sampling = state.task
        matcher = None
        calls = None
        if state.constraint or not sampling.needs_masks:
            return state.constraint
        # Ranks take different times to compile, so they couldn't poll at the same points.
        should_stop = batch.is_interrupted if self.backend.communicator.size == 1 else lambda: False
        if sampling.grammar and not (
            matcher := self.grammars.new_matcher(sampling.grammar, should_stop)
        ):
            return None
        if sampling.call_grammar:
            if not (call_matcher := self.grammars.new_matcher(sampling.call_grammar, should_stop)):
                return None
            calls = self.grammars.new_strict_calls(call_matcher, sampling)
        eos = self._start.eos_token_ids
        vocab_size = self._start.model.shape.vocab_size
        state.constraint = Constraint(
            sampling,
            matcher,
            state.prompt_length,
            eos,
            vocab_size,
            self._start.suppressed_token_ids,
            calls,
        )
        return state.constraint

    def _launch(self, batch: Batch) -> Launched[Samples]:
        return self.backend.launch(batch)

    def _advance(
        self, step: Step, states: list[SlotState[Sampling]], num_drafts: list[int]
    ) -> None:
        """Count each slot's computed tokens, and one sampled token if it has caught up.

        Accepted drafts are added in `_record`.
        """
        requests = zip(step.slots, states, step.num_tokens, num_drafts, strict=True)
        for slot, state, count, drafts in requests:
            state.computed += count
            if state.computed == state.length:
                self.tables.tokens[slot, state.length + drafts] = PENDING
                state.length += 1

    def _record(self, running: RunningStep[Samples], samples: Samples) -> StepResult:
        result = StepResult(running.step.id, [])
        tokens = samples.tokens.tolist()
        first = 0
        rows = zip(running.step.slots, running.states, running.targets, strict=True)
        for row, (slot, state, targets) in enumerate(rows):
            table = self.tables.tokens[slot]
            sampled = []
            is_finite = True
            for index, position in enumerate(targets, first):
                token = tokens[index]
                is_prompt = position < state.prompt_length
                is_finite &= token != NOT_FINITE
                wanted = state.task.prompt_logprobs if is_prompt else state.task.logprobs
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
