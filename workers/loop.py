"""The worker's life: load the model, then answer steps until the engine core goes."""

import gc
from collections.abc import Iterator

import msgspec

from camshaft.interrupts import map_interrupts
from camshaft.messages import Start
from camshaft.ring import RingEnd, RingReader, RingWriter
from camshaft.steps import Step, ToWorker
from camshaft.workers.runner import Runner


def serve(rings: str) -> None:
    inbound, outbound, interrupts = msgspec.json.decode(rings, type=tuple[RingEnd, RingEnd, int])
    messages = _read_messages(RingReader(inbound))
    writer, encode = RingWriter(outbound), msgspec.msgpack.Encoder().encode

    start = next(messages)
    assert isinstance(start, Start)
    runner = Runner(start, map_interrupts(interrupts))
    gc.freeze()  # or a full collection would walk all that was imported, in mid-stream
    writer.send_and_wait(encode(runner.ready))
    for step in messages:
        assert isinstance(step, Step)
        writer.send_and_wait(encode(runner.run(step)))


def _read_messages(reader: RingReader) -> Iterator[ToWorker]:
    decoder = msgspec.msgpack.Decoder(ToWorker)
    while True:
        yield from map(decoder.decode, reader.wait_and_receive())
