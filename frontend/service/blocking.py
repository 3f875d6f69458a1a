"""A wait on the caller's thread that Ctrl-C always ends cleanly."""

import contextlib
from queue import Empty, SimpleQueue
from typing import TypeVar

Item = TypeVar("Item")

_WAKE_SECONDS = 0.25


def take_interruptibly(queue: SimpleQueue[Item]) -> Item:
    """Wait for an item, waking now and then.

    Python doesn't notice a signal that comes just before it blocks until the thread next wakes.
    This takes a `SimpleQueue`, because Ctrl-C can leave the lock of an `Event` or a `Future` held.
    """
    while True:
        with contextlib.suppress(Empty):
            return queue.get(timeout=_WAKE_SECONDS)
