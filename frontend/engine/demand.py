"""Counts a model's live work by priority and tenant, for those who decide between models."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator

from camshaft.frontend.service.interface import Urgency


class Demand:
    def __init__(self, uses_priority: bool, on_change: Callable[[], None]) -> None:
        """`on_change` is called whenever `priority` or `tenants` has changed."""
        self.priority: int | None = None  # that of the most urgent work, or None without any
        self.tenants = frozenset[str]()  # those who have work of that priority
        self._uses_priority = uses_priority
        self._on_change = on_change
        self._counts: dict[int, Counter[str]] = {}

    def change(self, removed: Urgency | None = None, added: Urgency | None = None) -> None:
        has_new_names = False
        for urgency, step in ((added, +1), (removed, -1)):
            if urgency:
                priority = urgency.priority if self._uses_priority else 0
                counts = self._counts.setdefault(priority, Counter())
                counts[name := urgency.tenant.name] += step
                has_new_names |= counts[name] == max(step, 0)
                if not counts[name]:
                    del counts[name]
                if not counts:
                    del self._counts[priority]
        if has_new_names:
            self._report()

    @contextlib.contextmanager
    def claim(self, urgency: Urgency) -> Iterator[None]:
        """Count work that needs the model's processes and is no request, such as a grammar."""
        self.change(added=urgency)
        try:
            yield
        finally:
            self.change(removed=urgency)

    def _report(self) -> None:
        priority = min(self._counts, default=None)
        tenants = frozenset(() if priority is None else self._counts[priority])
        if (priority, tenants) != (self.priority, self.tenants):
            self.priority = priority
            self.tenants = tenants
            self._on_change()


def aged(priority: int, waited: float, period: float | None, most_urgent: int) -> int:
    """Apply `priority_aging_seconds` to a model that waits. It stops level with `most_urgent`."""
    return max(priority - int(waited / period), most_urgent) if period else priority
