"""Lets a step stop between layers, although a kernel that has been launched can't be recalled.

The host would otherwise launch a whole step at once. Here it stays a fixed number of layers ahead
of the device, and reads the core's signal before it launches more. The device always has work
queued, so it doesn't stall. A step whose layers run faster than they are launched never waits.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from camshaft.workers.backends.batch import Batch
from camshaft.workers.backends.cuda.transfers import Event

LAYERS_AHEAD = 2  # with one, any hiccup of the host would leave the device idle


class Interrupted(Exception):
    """Raised to abandon the model's `forward`."""


@dataclass
class LayerGate:
    """Holds the host back between the layers of one step, and raises if the step is interrupted."""

    batch: Batch
    record_event: Callable[[], Event]
    while_waiting: Callable[[], None] | None
    unfinished: deque[Event] = field(default_factory=deque)  # an event for the end of each layer

    def end_layer(self) -> None:
        self.unfinished.append(self.record_event())
        if len(self.unfinished) > LAYERS_AHEAD:
            self.unfinished.popleft().synchronize()
            self.batch.interruptions.show_life()
        if self.while_waiting:
            self.while_waiting()
        if self.batch.is_interrupted():
            raise Interrupted
