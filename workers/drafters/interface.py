"""What a drafter provides. Its guesses change how fast tokens come, and never which."""

from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from camshaft.steps import Step
from camshaft.workers.slots import SlotTables


class Proposal(NamedTuple):
    counts: list[int]  # for each row of the step, at most what it was granted
    seconds: float = 0.0  # spent on drafts beyond each request's first


class Drafter(Protocol):
    extra_rows: int  # what it adds to each request's input rows
    kv_bytes_per_token: int

    def prepare(self, tables: SlotTables, num_blocks: int) -> None: ...

    def admit(self, slot: int) -> None:
        """Another request has taken the slot."""

    def propose(self, step: Step, interrupts: NDArray[np.int64]) -> Proposal:
        """Write drafts into the token table, after each request's known tokens.

        It is called for every step, also for those without drafts, so that it can keep up.
        """
