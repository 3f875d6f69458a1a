"""One step while it is being planned, and then while it is in flight."""

from camshaft.engine_core.budget import Budget
from camshaft.engine_core.request import Lease, Request
from camshaft.steps import Admission, Step


def _pass_order(lease: Lease) -> tuple[int, bool, int]:
    """By priority; then decodes before prompt chunks, so a long prompt never stalls a stream."""
    request = lease.request
    return request.priority, len(request.tokens) - lease.planned > 1, request.arrival


class Plan:
    step: Step  # set by `seal`

    def __init__(self, running: list[Lease], budget: Budget) -> None:
        self.budget = budget
        self.order = sorted(running, key=_pass_order)
        self.cursor = 0  # the next lease of `order` to visit
        self.tokens: dict[Lease, int] = {}
        self.drafts: dict[Lease, int] = {}
        self.evicted: set[Request] = set()
        self.admitting = True

    def grant(self, lease: Lease, tokens: int) -> None:
        self.tokens[lease] = tokens
        self.budget.charge(tokens)

    def grant_drafts(self, lease: Lease, drafts: int) -> None:
        self.drafts[lease] = drafts
        self.budget.charge_drafts(drafts)

    def withdraw(self, victim: Lease) -> None:
        """Take a lease out of the pass, with all that it was granted."""
        self.evicted.add(victim.request)
        place = self.order.index(victim)
        del self.order[place]
        if place < self.cursor:  # all later leases have moved down: don't skip one
            self.cursor -= 1
        if victim in self.tokens:
            self.budget.refund(self.tokens.pop(victim) + self.drafts.pop(victim, 0))

    def seal(self, step_id: int) -> None:
        """Write the step. Only now do leases advance, so a withdrawal has nothing to undo."""
        step = self.step = Step(step_id)
        step.slots = [lease.slot for lease in self.tokens]
        step.num_tokens = list(self.tokens.values())
        step.num_drafts = [0] * len(self.tokens)
        if self.drafts:
            step.num_drafts = [self.drafts.get(lease, 0) for lease in self.tokens]
        for lease, tokens, drafts in zip(
            self.tokens, step.num_tokens, step.num_drafts, strict=True
        ):
            if lease.blocks_sent < len(lease.blocks):
                _send_news(lease, step)
            lease.planned += tokens + drafts


def _send_news(lease: Lease, step: Step) -> None:
    request, sent = lease.request, lease.blocks_sent
    if not sent:
        step.admissions.append(
            Admission(
                slot=lease.slot,
                token_ids=request.tokens.copy(),
                prompt_length=request.prompt_length,
                computed=lease.planned,
                scored=request.scored,
                sampling=request.sampling,
            )
        )
    step.block_slots += [lease.slot] * (len(lease.blocks) - sent)
    step.block_indexes += range(sent, len(lease.blocks))
    step.block_ids += lease.blocks[sent:]
    lease.blocks_sent = len(lease.blocks)
