"""Two ways to wait for another thread that never hold up Ctrl-C or the program's exit."""

import asyncio
import contextlib
import threading
from collections.abc import Callable
from concurrent.futures import Future
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

Result = TypeVar("Result")

_WAKE_SECONDS = 0.25


async def in_background(function: Callable[..., Result], *arguments: Any) -> Result:
    """Like `asyncio.to_thread`, but Python doesn't wait for this thread at exit or after Ctrl-C.

    Whatever the function raises, the caller gets an `Exception`.
    """
    future: Future[Result] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(function(*arguments))
        except MemoryError:
            pass  # Its traceback holds the memory that was taken, and waking the caller needs some.
        except BaseException as error:
            future.set_exception(_as_ordinary_error(error))
        if not future.done():
            future.set_exception(MemoryError())

    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(future)


def _as_ordinary_error(error: BaseException) -> Exception:
    """Wrap the errors that would leave a caller waiting for ever.

    asyncio's futures refuse `StopIteration`, `SystemExit` stops the event loop, and a panic in a
    Rust library passes every `except Exception`.
    """
    if isinstance(error, Exception) and not isinstance(error, StopIteration):
        return error
    wrapped = RuntimeError(f"{error!r} was raised in a background thread.")
    wrapped.__cause__ = error
    return wrapped


def take_interruptibly(queue: SimpleQueue[Result]) -> Result:
    """Wait for an item, waking now and then.

    Python doesn't notice a signal that comes just before it blocks until the thread next wakes.
    This takes a `SimpleQueue`, because Ctrl-C can leave the lock of an `Event` or a `Future` held.
    """
    while True:
        with contextlib.suppress(Empty):
            return queue.get(timeout=_WAKE_SECONDS)
