"""Runs steps that sample tokens, with their masks, drafts and logprobs."""

from camshaft.protocol.messages import NO_LOGPROBS, Sampling, TokenScore
from camshaft.protocol.steps import GRAMMAR_FAILED, NOT_FINITE, Step, StepResult
from camshaft.workers.backends.batch import Samples
from camshaft.workers.backends.batch_builder import BatchBuilder
from camshaft.workers.running.runner import Runner, RunningStep
from camshaft.workers.sampling.constraint import Constraint
from camshaft.workers.slots import SlotState


class GenerationRunner(Runner):
    def _add_rows(self, batch: BatchBuilder, step: Step) -> list[list[int]]:
        """Where a grammar rules a draft out, this lowers `step.num_drafts`."""
        all_targets = []
        num_drafts = step.num_drafts
        for request, slot in enumerate(step.slots):
            state = self.tables.states[slot]
            first = state.computed
            end = first + step.num_tokens[request]
            masks = []
            targets = list(range(max(first + 1, state.scored), min(end + 1, state.prompt_length)))
            if end == state.length:
                # Masks take time, so an interrupted step stops making them.
                if (constraint := self._constraint(state, batch)) and not batch.is_interrupted():
                    masks = constraint.masks(self.tables.tokens[slot], end, num_drafts[request])
                    num_drafts[request] = len(masks) - 1
                targets += range(end, end + num_drafts[request] + 1)
            batch.add(slot, first, end, targets, num_drafts[request], masks)
            all_targets.append(targets)
        return all_targets

    def _constraint(self, state: SlotState[Sampling], batch: BatchBuilder) -> Constraint | None:
        """Returns None if none is needed, or if the step is interrupted while it is compiled."""
        if not state.constraint and state.task.needs_masks:
            # Ranks take different times to compile, so they couldn't poll at the same points.
            stop = batch.is_interrupted if self.backend.communicator.size == 1 else lambda: False
            state.constraint = self.grammars.new_constraint(state.task, state.prompt_length, stop)
        return state.constraint

    def _record(self, running: RunningStep, samples: Samples) -> StepResult:
        result = StepResult(running.step.id, [])
        tokens = samples.tokens.tolist()
        first = 0
        requests = zip(running.step.slots, running.states, running.targets, strict=True)
        for request, (slot, state, targets) in enumerate(requests):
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
                    scores.setdefault(request, []).append(_score(samples, index, wanted))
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
