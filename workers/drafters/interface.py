"""The drafter interface. A drafter changes how fast tokens come, and never which."""

from typing import NamedTuple, Protocol

from camshaft.protocol.steps import Step
from camshaft.workers.backends.interface import Backend
from camshaft.workers.interruptions import Interruptions
from camshaft.workers.slots import SlotTables


class Proposal(NamedTuple):
    counts: list[int]  # drafts made for each request, at most as many as the step granted
    seconds: float = 0.0  # spent on drafts beyond each request's first


class Drafter(Protocol):
    extra_rows: int  # input rows that it adds for each request
    backends: list[Backend]  # its own back ends, whose caches the runner sizes with the model's

    def propose(self, step: Step, tables: SlotTables, interruptions: Interruptions) -> Proposal:
        """Write drafts into the token table, after each request's known tokens.

        It is called for every step, also for those without drafts, so that it can keep up.
        """
