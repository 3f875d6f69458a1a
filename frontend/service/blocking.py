"""A wait on the caller's thread that Ctrl-C always ends cleanly."""

import contextlib
from queue import Empty, SimpleQueue
from typing import TypeVar

Item = TypeVar("Item")

_WAKE_SECONDS = 0.25


def take_interruptibly(queue: SimpleQueue[Item]) -> Item:
    """Python misses a signal that comes just before it blocks, until the thread next wakes.

    An `Event` or a `Future` won't do: interrupted at the wrong line, they leave their lock broken.
    """
    while True:
        with contextlib.suppress(Empty):
            return queue.get(timeout=_WAKE_SECONDS)
