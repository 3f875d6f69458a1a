"""Drafts with a smaller model, which has its own KV cache but uses the same block ids.

It samples with the request's own settings and noise, so it tends to draw the target's token at any
temperature. It runs every token that the target runs, so that cached prefixes serve it too.
"""

import time
from typing import NamedTuple

from camshaft.protocol.steps import Step
from camshaft.workers.backends.batch_builder import BatchBuilder, StateUse, find_state_uses
from camshaft.workers.backends.interface import Backend
from camshaft.workers.drafters.interface import Proposal
from camshaft.workers.interruptions import Interruptions
from camshaft.workers.slots import SlotTables


class _Request(NamedTuple):
    slot: int
    end: int  # the position after its known tokens
    drafts: int
    states: StateUse | None


class DraftModel:
    # The drafter never computes KV for its own last draft. If all drafts are accepted, it has one
    # token to catch up on in the next step: the extra row. If the request is preempted just then,
    # its caches miss that token, which can make later drafts worse but never changes an answer.
    extra_rows = 1

    def __init__(self, backend: Backend) -> None:
        self.backends = [backend]
        self._computed: dict[int, int] = {}

    def propose(self, step: Step, tables: SlotTables, interruptions: Interruptions) -> Proposal:
        self._computed |= {admission.slot: admission.computed for admission in step.admissions}
        requests = []
        columns = step.slots, step.num_tokens, step.num_drafts, find_state_uses(step)
        for slot, count, drafts, states in zip(*columns, strict=True):
            computed = tables.states[slot].computed
            self._computed[slot] = min(self._computed[slot], computed)  # forget rejected drafts
            requests.append(_Request(slot, computed + count, drafts, states))

        completed = self._run(requests, 0, tables, BatchBuilder(step.id, interruptions))
        started = time.perf_counter()
        for turn in range(1, max(step.num_drafts)):
            if not completed:
                break
            requests = [request for request in requests if request.drafts > turn]
            completed = self._run(requests, turn, tables, BatchBuilder(step.id, interruptions))
        return Proposal(step.num_drafts, time.perf_counter() - started)

    def _run(
        self, requests: list[_Request], turn: int, tables: SlotTables, batch: BatchBuilder
    ) -> bool:
        """Make each request's draft number `turn`. Returns False if the step was interrupted."""
        for slot, end, drafts, states in requests:
            batch.add(slot, self._computed[slot], end + turn, [end + turn] if drafts else [])
            if states:  # later turns go on from what the first has written
                batch.add_states(states._replace(source=states.target) if turn else states, end)
        samples = self.backends[0].launch(batch.build()).wait()
        if samples is None:
            return False
        tokens = iter(samples.tokens.tolist())
        for slot, end, drafts, _ in requests:
            self._computed[slot] = end + turn
            if drafts:
                tables.tokens[slot, end + turn] = max(next(tokens), 0)  # not NOT_FINITE
        return True
