"""The drafter interface. A drafter changes how fast tokens come, and never which."""

from collections.abc import Sequence

from camshaft.protocol.steps import Step
from camshaft.workers.backends.interface import Backend
from camshaft.workers.interruptions import Interruptions
from camshaft.workers.slots import SlotTables


class Drafter:
    """Drafts nothing. It serves when speculative decoding is off."""

    extra_rows = 0  # input rows that it adds for each request
    makes_offers = False  # it can't always draft, so `offer` says when it can
    backends: Sequence[Backend] = ()  # its own, whose caches the runner sizes with the model's

    def propose(self, step: Step, tables: SlotTables, interruptions: Interruptions) -> float:
        """Write drafts after each request's known tokens. Lower `step.num_drafts` to those made.

        It is called for every step, also for those without drafts, so that it can keep up.
        Returns the seconds spent on drafts beyond each request's first.
        """
        return 0.0

    def offer(self, slot: int, tables: SlotTables) -> int:
        """The most drafts that it could make after a request's newest token."""
        return 0
