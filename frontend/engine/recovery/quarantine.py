"""Finds a sequence that crashes the engine, without failing those that only ran beside it.

Each crash is a *strike* against every sequence in flight, and any output clears a sequence's
strikes. One with enough strikes is a *suspect*. Suspects are bisected: half are *held* out of the
engine while the others run. When only one is left, it is *isolated*: nothing else runs until it
gives an output or crashes the engine again. So no other request can get it convicted.
"""

from collections import Counter

_SUSPECT_AT = 2  # crashes in a row with no output between them


class Quarantine:
    def __init__(self) -> None:
        self.strikes = Counter[int]()
        self._held: list[list[int]] = []  # the half that was held last comes last
        self._isolated: int | None = None

    def allows(self, id: int) -> bool:
        if self._isolated is not None:
            return id == self._isolated
        return not any(id in half for half in self._held)

    def on_crash(self, in_flight: list[int]) -> int | None:
        """Return the culprit, once that is certain. `in_flight` has the most urgent first."""
        if self._isolated in in_flight:
            return self._isolated
        self.strikes.update(in_flight)
        suspects = [id for id in in_flight if self.strikes[id] >= _SUSPECT_AT]
        if len(suspects) == 1:
            [self._isolated] = suspects
        elif suspects:
            self._held.append(suspects[len(suspects) // 2 :])
        return None

    def clear(self, ids: list[int]) -> None:
        """Acquit sequences that have had an output or have ended, which may release others."""
        for id in ids:
            del self.strikes[id]
        if self._isolated not in self.strikes:
            self._isolated = None
        halves = ([id for id in half if id in self.strikes] for half in self._held)
        self._held = [half for half in halves if half]
        suspects = sum(count >= _SUSPECT_AT for count in self.strikes.values())
        if self._held and suspects <= sum(map(len, self._held)):
            # No suspect is running, so the latest crash points to the half that was held with it.
            latest = self._held.pop()
            if len(latest) > 1:
                self._held.append(latest[len(latest) // 2 :])
