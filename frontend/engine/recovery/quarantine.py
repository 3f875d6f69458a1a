"""Finds a sequence that crashes the engine, without failing those that only ran beside it.

Each crash is a *strike* against every sequence in flight, and any output clears a sequence's
strikes. One with enough strikes is a *suspect*. Suspects are bisected: half are *held* out of the
engine while the others run, until one crashes the engine as the only suspect.
"""

from collections import Counter

_SUSPECT_AT = 2  # crashes in a row with no output between them
_GUILTY_AT = 2  # crashes as the only suspect in flight


class Quarantine:
    def __init__(self) -> None:
        self.strikes = Counter[int]()
        self.held: list[int] = []
        self._alone = Counter[int]()

    def on_crash(self, in_flight: list[int]) -> int | None:
        """`in_flight` has the most urgent first. Returns the culprit, once that is certain."""
        self.strikes.update(in_flight)
        suspects = [id for id in in_flight if self.strikes[id] >= _SUSPECT_AT]
        if len(suspects) != 1:
            self.held[:0] = suspects[len(suspects) // 2 :]
            return None
        self._alone[suspects[0]] += 1
        return suspects[0] if self._alone[suspects[0]] >= _GUILTY_AT else None

    def clear(self, ids: list[int]) -> list[int]:
        """Clear sequences that have had an output or have ended.

        Returns held ones to send again.
        """
        for id in ids:
            del self.strikes[id], self._alone[id]
        self.held = [id for id in self.held if id in self.strikes]
        if sum(count >= _SUSPECT_AT for count in self.strikes.values()) > len(self.held):
            return []  # others are still on trial
        half = -(-len(self.held) // 2)
        released, self.held = self.held[:half], self.held[half:]
        return released
