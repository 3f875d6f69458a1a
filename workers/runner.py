"""Turns a step into a batch for the back end, and its samples into a result."""

import time

import numpy as np

from camshaft.messages import NO_LOGPROBS, Start, TokenScore
from camshaft.steps import NOT_FINITE, Step, StepResult
from camshaft.workers import capacity
from camshaft.workers.backends import create_backend
from camshaft.workers.backends.interface import Batch, Samples
from camshaft.workers.checkpoint import Checkpoint
from camshaft.workers.models import load_model
from camshaft.workers.slots import SlotTables


class Runner:
    def __init__(self, start: Start, interrupts: memoryview) -> None:
        config = start.config
        self._interrupts = np.frombuffer(interrupts, np.int64)
        capacity.check_weights_fit(start.weight_files)
        checkpoint = Checkpoint(start.weight_files, config.dtype)
        self.backend = create_backend(config, start.model)
        model = load_model(start.model, checkpoint, self.backend)
        self.ready = capacity.size_cache(
            config, start.model, self.backend.kv_bytes_per_token, capacity.available_memory()
        )
        self.tables = SlotTables(config.max_num_seqs, self.ready.max_model_len, config.block_size)
        self.backend.prepare(model, self.tables, self.ready.num_blocks)

    def run(self, step: Step) -> StepResult:
        started = time.perf_counter()
        for admission in step.admissions:
            self.tables.admit(admission)
        if step.block_ids:
            self.tables.blocks[step.block_slots, step.block_indexes] = step.block_ids
        batch, wanted = self._build_batch(step)
        samples = None if batch.is_interrupted() else self.backend.run(batch)
        if samples is None:
            return StepResult(step.id, [], interrupted=True)
        result = self._record(step, wanted, samples)
        result.seconds = time.perf_counter() - started
        return result

    def _build_batch(self, step: Step) -> tuple[Batch, list[list[int]]]:
        """Also returns, for each request, the positions of the tokens to score or sample."""
        slots: list[int] = []
        positions: list[int] = []
        output_rows: list[int] = []
        request_starts, wanted = [0], []
        for slot, count in zip(step.slots, step.num_tokens, strict=True):
            state = self.tables.progress[slot]
            first, end = state.computed, state.computed + count
            # The row at position p predicts the token at p + 1.
            targets = list(range(max(first + 1, state.scored), min(end + 1, state.prompt_length)))
            if end == state.length:
                targets.append(end)
            output_rows += [len(slots) + target - 1 - first for target in targets]
            slots += [slot] * count
            positions += range(first, end)
            request_starts.append(len(slots))
            wanted.append(targets)
        columns = [np.array(column, np.int32) for column in (slots, positions, output_rows)]
        return Batch(
            columns[0], columns[1], request_starts, columns[2], step.id, self._interrupts
        ), wanted

    def _record(self, step: Step, wanted: list[list[int]], samples: Samples) -> StepResult:
        result = StepResult(step.id, [[] for _ in step.slots])
        outputs = enumerate(samples.tokens.tolist())
        for row, (slot, count) in enumerate(zip(step.slots, step.num_tokens, strict=True)):
            state = self.tables.progress[slot]
            state.computed += count
            for position, (index, token) in zip(wanted[row], outputs, strict=False):
                if position == state.length:
                    # A step that is already on its way may still read this slot, even after a NaN.
                    self.tables.tokens[slot, position] = max(token, 0)
                    state.length += 1
                if token == NOT_FINITE or result.token_ids[row] == [NOT_FINITE]:
                    result.token_ids[row] = [NOT_FINITE]
                elif position < state.prompt_length:
                    score = _score(samples, index, state.sampling.prompt_logprobs)
                    result.prompt_scores.setdefault(row, []).append(score)
                else:
                    result.token_ids[row].append(token)
                    if state.sampling.logprobs != NO_LOGPROBS:
                        score = _score(samples, index, state.sampling.logprobs)
                        result.scores.setdefault(row, []).append(score)
        return result


def _score(samples: Samples, index: int, alternatives: int) -> TokenScore:
    return TokenScore(
        float(samples.logprobs[index]),
        int(samples.ranks[index]),
        samples.top_tokens[index, :alternatives].tolist(),
        samples.top_logprobs[index, :alternatives].tolist(),
    )
