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
        self._held: list[int] = []
        self._isolated: int | None = None

    def allows(self, id: int) -> bool:
        return id not in self._held if self._isolated is None else id == self._isolated

    def on_crash(self, in_flight: list[int]) -> int | None:
        """`in_flight` has the most urgent first. Returns the culprit, once that is certain."""
        if self._isolated in in_flight:
            return self._isolated
        self.strikes.update(in_flight)
        suspects = [id for id in in_flight if self.strikes[id] >= _SUSPECT_AT]
        if len(suspects) == 1:
            [self._isolated] = suspects
        else:
            self._held[:0] = suspects[len(suspects) // 2 :]
        return None

    def clear(self, ids: list[int]) -> None:
        """These sequences have had an output, or have ended. Others may then be allowed to run."""
        for id in ids:
            del self.strikes[id]
        if self._isolated not in self.strikes:
            self._isolated = None
        self._held = [id for id in self._held if id in self.strikes]
        if sum(count >= _SUSPECT_AT for count in self.strikes.values()) <= len(self._held):
            # No suspect is running, so try the next half.
            del self._held[: (len(self._held) + 1) // 2]
