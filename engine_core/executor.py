"""Starts the workers and talks to them: one ring to them, one ring back, and a lifeline each."""

import os
from collections.abc import Container

import msgspec

from camshaft.errors import CamshaftError
from camshaft.protocol.ring import RingReader, RingWriter, create_ring
from camshaft.protocol.signals import HEARTBEAT, INTERRUPTED, create_signals, map_signals
from camshaft.protocol.steps import FromWorker, ToWorker, WorkerLinks
from camshaft.system.children import Child
from camshaft.system.syscalls import memfd_create


class Executor:
    def __init__(self, size: int = 1, module: str = "camshaft.workers") -> None:
        steps = create_ring(readers=size)
        results = create_ring(readers=1)
        self._writer = RingWriter(steps)
        self._reader = RingReader(results.for_reader(0))
        self._encoder = msgspec.msgpack.Encoder()
        self._decoder = msgspec.msgpack.Decoder(FromWorker)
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
                signals=signals,
                rendezvous=rendezvous,
                pipes=pipe_ends,
            )
            name = f"worker of rank {rank}" if size > 1 else "worker"
            argument = msgspec.json.encode(links).decode()
            self._workers.append(Child(name, module, argument, links.descriptors()))

    def send(self, message: ToWorker) -> None:
        self._writer.send(self._encoder.encode(message))

    def interrupt(self, step_id: int) -> None:
        """Have the workers drop this step and all before it."""
        self._signals[INTERRUPTED] = step_id

    def descriptors(self) -> list[int]:
        """The file descriptors to wait on before calling `receive`."""
        lifelines = [worker.lifeline.fileno() for worker in self._workers]
        return [self._reader.doorbell, *lifelines, *self._writer.blocked_on()]

    def find_death(self, readable: Container[object]) -> CamshaftError | None:
        dead = (worker for worker in self._workers if worker.lifeline.fileno() in readable)
        # When one rank dies, its peers crash too, with long tracebacks. The shortest report is
        # therefore that of the rank that died first.
        return min(
            (worker.cause_of_death() for worker in dead), key=lambda c: len(str(c)), default=None
        )

    def heartbeat(self) -> int:
        return self._signals[HEARTBEAT]

    def receive(self) -> list[FromWorker]:
        self._writer.flush()
        return [self._decoder.decode(message) for message in self._reader.receive()]

    def stop(self) -> None:
        for worker in self._workers:
            worker.stop()
