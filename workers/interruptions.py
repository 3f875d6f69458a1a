"""A worker's side of `camshaft.protocol.signals`: which steps to drop, and the heartbeat."""

import numpy as np

from camshaft.protocol.signals import HEARTBEAT, INTERRUPTED, SIZE
from camshaft.workers.ranks.communicator import Communicator


class Interruptions:
    """Says whether a step is to be dropped. Without `signals`, as in warm-up, none ever is."""

    def __init__(
        self, signals: memoryview | None = None, communicator: Communicator | None = None
    ) -> None:
        self.signals = np.frombuffer(signals or bytearray(8 * SIZE), np.int64)
        self._communicator = communicator or Communicator()
        self._last_dropped = 0

    def drops(self, step_id: int) -> bool:
        """Whether the core has interrupted this step, as rank 0 sees it.

        Every rank must ask at the same points. If each read the signal for itself, one could stop
        while another, which read it a moment sooner, waited for ever in the next all-reduce.
        """
        if self._last_dropped < step_id:
            self._last_dropped = self._communicator.broadcast(int(self.signals[INTERRUPTED]))
        return self._last_dropped >= step_id

    def show_life(self) -> None:
        self.signals[HEARTBEAT] += 1
