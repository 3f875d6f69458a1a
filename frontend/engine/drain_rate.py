"""Estimates when a refused client should come back, from how fast sequences have been finishing."""

import math
from collections import deque

LONGEST_WAIT_SECONDS = 60  # the openai SDK ignores a longer Retry-After
_REMEMBERED = 256


class DrainRate:
    def __init__(self) -> None:
        self._times: deque[float] = deque(maxlen=_REMEMBERED)  # the start, and then each finish

    def start(self, now: float) -> None:
        """The engine has work again. Its idle time says nothing about its rate."""
        self._times.clear()
        self._times.append(now)

    def note_finish(self, now: float) -> None:
        self._times.append(now)

    def seconds_to_finish(self, sequences: int, now: float) -> int:
        """If none has finished yet, the best guess is that one is about to."""
        seconds_each = (now - self._times[0]) / max(len(self._times) - 1, 1)
        return min(max(math.ceil(sequences * seconds_each), 1), LONGEST_WAIT_SECONDS)
