"""Starts the workers and talks to them: rings for steps and for transfers, and a lifeline each."""

import os
from collections.abc import Container
from typing import TYPE_CHECKING

import msgspec

from camshaft.errors import CamshaftError
from camshaft.protocol.links import WorkerLinks
from camshaft.protocol.ring import RingReader, RingWriter, create_ring
from camshaft.protocol.signals import HEARTBEAT, INTERRUPTED, create_signals, map_signals
from camshaft.protocol.transfers import Transfer, Transferred
from camshaft.system.children import Child
from camshaft.system.syscalls import memfd_create

if TYPE_CHECKING:
    from camshaft.protocol.steps import FromWorker, ToWorker


class Executor:
    def __init__(self, size: int = 1, module: str = "camshaft.workers") -> None:
        steps = create_ring(readers=size)
        results = create_ring(readers=1)
        self._writer = RingWriter(steps)
        self._reader = RingReader(results.for_reader(0))
        transfers = create_ring(readers=size, num_slots=4)
        transferred = [create_ring(readers=1, num_slots=4) for _ in range(size)]
        self._disk_writer = RingWriter(transfers)
        self._disk_readers = [RingReader(ring) for ring in transferred]
        self._encoder = msgspec.msgpack.Encoder()
        signals = create_signals()
        rendezvous = memfd_create("camshaft-rendezvous")
        self._signals = map_signals(signals)
        self._workers = []
        pipes = [os.pipe() for _ in range(1, size)]
        for rank in range(size):
            pipe_ends = [pipes[rank - 1][0]] if rank else [writing for _, writing in pipes]
            links = WorkerLinks(
                rank=rank,
                steps=steps.for_reader(rank),
                results=None if rank else results,
                transfers=transfers.for_reader(rank),
                transferred=transferred[rank],
                signals=signals,
                rendezvous=rendezvous,
                pipes=pipe_ends,
            )
            name = f"worker of rank {rank}" if size > 1 else "worker"
            argument = msgspec.json.encode(links).decode()
            self._workers.append(Child(name, module, argument, links.descriptors()))
        from camshaft.protocol.steps import FromWorker  # a slow import: start the workers first

        self._decoder = msgspec.msgpack.Decoder(FromWorker)

    def send(self, message: "ToWorker") -> None:
        self._writer.send(self._encoder.encode(message))

    def send_transfer(self, transfer: Transfer) -> None:
        """This never has to wait for room: a transfer fits one slot, and one is out at a time."""
        self._disk_writer.send(self._encoder.encode(transfer))

    def interrupt(self, step_id: int) -> None:
        """Have the workers drop this step and all before it."""
        self._signals[INTERRUPTED] = step_id

    def descriptors(self) -> list[int]:
        """The file descriptors to wait on before calling `receive`."""
        lifelines = [worker.lifeline.fileno() for worker in self._workers]
        doorbells = [reader.doorbell for reader in (self._reader, *self._disk_readers)]
        return [*doorbells, *lifelines, *self._writer.blocked_on()]

    def find_death(self, readable: Container[object]) -> CamshaftError | None:
        dead = (worker for worker in self._workers if worker.lifeline.fileno() in readable)
        # When one rank dies, its peers crash too, with long tracebacks. The shortest report is
        # therefore that of the rank that died first.
        return min(
            (worker.cause_of_death() for worker in dead), key=lambda c: len(str(c)), default=None
        )

    def heartbeat(self) -> int:
        return self._signals[HEARTBEAT]

    def receive(self) -> list["FromWorker"]:
        self._writer.flush()
        return [self._decoder.decode(message) for message in self._reader.receive()]

    def receive_transferred(self, readable: Container[object]) -> list[Transferred]:
        readers = [reader for reader in self._disk_readers if reader.doorbell in readable]
        messages = [message for reader in readers for message in reader.receive()]
        return [msgspec.msgpack.decode(message, type=Transferred) for message in messages]

    def stop(self) -> None:
        for worker in self._workers:
            worker.stop()
