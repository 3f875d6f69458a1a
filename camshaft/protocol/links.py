"""What a worker inherits from the engine core.

It is apart from the messages, so that the core can start its workers before it imports those.
"""

from msgspec import Struct

from camshaft.protocol.ring import RingEnd


class WorkerLinks(Struct):
    """A worker's rank and the file descriptors that it inherits."""

    rank: int
    steps: RingEnd
    results: RingEnd | None  # only rank 0 answers
    transfers: RingEnd  # these two are for the disk thread: see `transfers.py`
    transferred: RingEnd
    signals: int  # the shared memory of `signals.py`
    rendezvous: int  # an empty file, through which the ranks set up torch.distributed
    pipes: list[int]  # from rank 0 to each other rank. Rank 0 has the write ends

    def descriptors(self) -> list[int]:
        rings = filter(None, [self.steps, self.results, self.transfers, self.transferred])
        descriptors = [each for ring in rings for each in ring.descriptors()]
        return [*descriptors, self.signals, self.rendezvous, *self.pipes]
