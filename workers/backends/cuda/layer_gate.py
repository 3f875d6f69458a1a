"""Lets a step stop between layers, although a kernel that has been launched can't be recalled.

The host would otherwise launch a whole step at once. Here it stays a fixed number of layers ahead
of the device, and reads the core's signal before it launches more. The device always has work
queued, so it doesn't stall. A step whose layers run faster than they are launched never waits.
"""

from collections import deque
from collections.abc import Callable

from camshaft.workers.backends.batch import Batch
from camshaft.workers.backends.cuda.transfers import Event

LAYERS_AHEAD = 2  # with one, any hiccup of the host would leave the device idle


class Interrupted(Exception):
    """Raised to abandon the model's `forward`."""


class LayerGate:
    """Holds the host back between the layers of one step, and raises if the step is interrupted."""

    def __init__(
        self,
        batch: Batch,
        record_event: Callable[[], Event],
        while_waiting: Callable[[], None] | None,
    ) -> None:
        self._batch = batch
        self._record_event = record_event
        self._while_waiting = while_waiting
        self._unfinished: deque[Event] = deque()  # an event for the end of each layer

    def end_layer(self) -> None:
        self._unfinished.append(self._record_event())
        if len(self._unfinished) > LAYERS_AHEAD:
            self._unfinished.popleft().synchronize()
            self._batch.interruptions.show_life()
        if self._while_waiting:
            self._while_waiting()
        if self._batch.is_interrupted():
            raise Interrupted
