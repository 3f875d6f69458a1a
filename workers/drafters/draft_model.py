"""Drafts with a smaller model, which has its own KV cache but uses the same block ids.

It samples with the request's own settings and noise, so it tends to draw the target's token at any
temperature. It runs every token that the target runs, so that cached prefixes serve it too.
"""

import time

from msgspec.structs import replace

from camshaft.protocol.steps import Step
from camshaft.workers.backends.batch_builder import BatchBuilder
from camshaft.workers.backends.interface import Backend
from camshaft.workers.drafters.interface import Drafter
from camshaft.workers.interruptions import Interruptions
from camshaft.workers.slots import SlotTables


class DraftModel(Drafter):
    # The drafter never computes KV for its own last draft. If all drafts are accepted, it has one
    # token to catch up on in the next step: the extra row. If the request is preempted just then,
    # its caches miss that token, which can make later drafts worse but never changes an answer.
    extra_rows = 1

    def __init__(self, backend: Backend) -> None:
        self.backends = [backend]
        self._computed: dict[int, int] = {}

    def propose(self, step: Step, tables: SlotTables, interruptions: Interruptions) -> float:
        self._computed |= {admission.slot: admission.computed for admission in step.admissions}
        requests = []  # each one's slot, the position after its known tokens, and its drafts
        for slot, count, drafts in zip(step.slots, step.num_tokens, step.num_drafts, strict=True):
            computed = tables.states[slot].computed
            self._computed[slot] = min(self._computed[slot], computed)  # forget rejected drafts
            requests.append((slot, computed + count, drafts))

        def run_turn(turn: int, step: Step) -> bool:
            """Make each request's draft number `turn`. Returns False if it was interrupted."""
            batch = BatchBuilder(step, interruptions)
            for slot, end, drafts in requests:
                batch.add(slot, self._computed[slot], end, [end + turn] if drafts else [], turn)
            samples = self.backends[0].launch(batch.build()).wait()
            if samples is None:
                return False
            tokens = iter(samples.tokens.tolist())
            for slot, end, drafts in requests:
                self._computed[slot] = end + turn
                if drafts:
                    tables.tokens[slot, end + turn] = max(next(tokens), 0)  # not NOT_FINITE
            return True

        if not requests or not run_turn(0, step):
            return 0.0
        started = time.perf_counter()
        step = replace(step, source_states=step.target_states)  # go on from what turn 0 wrote
        for turn in range(1, max(step.num_drafts)):
            requests = [(slot, end, drafts) for slot, end, drafts in requests if drafts > turn]
            if not run_turn(turn, step):
                break
        return time.perf_counter() - started
