"""Finds a sequence that crashes the engine, without failing those that only ran beside it."""

from collections import Counter

_SUSPECT_AT = 2  # crashes in a row with no output between them
_GUILTY_AT = 2  # crashes as the only suspect in flight


class Quarantine:
    """Suspects that crash together are halved: some run, and the others wait for the outcome."""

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
        """These have had an output, or have ended. Returns held ones that may now run."""
        for id in ids:
            del self.strikes[id], self._alone[id]
        self.held = [id for id in self.held if id in self.strikes]
        if sum(count >= _SUSPECT_AT for count in self.strikes.values()) > len(self.held):
            return []  # others are still on trial
        half = -(-len(self.held) // 2)
        released, self.held = self.held[:half], self.held[half:]
        return released
