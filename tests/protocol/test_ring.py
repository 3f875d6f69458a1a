import contextlib
import os
import threading

from hypothesis import given
from hypothesis import strategies as st

from camshaft.protocol.ring import RingReader, RingWriter, create_ring


@contextlib.contextmanager
def small_ring(readers):
    end = create_ring(readers, num_slots=3, slot_bytes=32)
    yield RingWriter(end), [RingReader(end.for_reader(index)) for index in range(readers)]
    for descriptor in end.descriptors():
        os.close(descriptor)


@given(st.lists(st.binary(max_size=200) | st.integers(0, 2)))
def test_every_reader_gets_every_message_in_any_interleaving(events):
    """An event is a message to send, or the number of a reader that takes its turn."""
    with small_ring(readers=3) as (writer, readers):
        sent, received = [], [[], [], []]
        for event in events:
            if isinstance(event, bytes):
                writer.send(event)
                sent.append(event)
            else:
                received[event] += readers[event].receive()
        for _ in range(10 * len(sent)):
            writer.flush()
            for reader, messages in zip(readers, received, strict=True):
                messages += reader.receive()
        assert received == [sent] * 3


def test_the_slowest_reader_holds_the_writer_back():
    with small_ring(readers=2) as (writer, (fast, slow)):
        for number in range(5):
            writer.send(bytes([number]))
        assert len(fast.receive()) == 3
        writer.flush()
        assert fast.receive() == [] and len(writer.blocked_on()) == 1
        assert len(slow.receive()) == 3
        writer.flush()
        assert fast.receive() == [b"\3", b"\4"] and writer.blocked_on() == []


def test_a_message_larger_than_the_ring_wakes_both_sides_in_turn():
    message = os.urandom(100_000)
    with small_ring(readers=1) as (writer, [reader]):
        thread = threading.Thread(target=writer.send_and_wait, args=[message])
        thread.start()
        assert reader.wait_and_receive() == [message]
        thread.join()
