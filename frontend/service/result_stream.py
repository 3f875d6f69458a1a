"""Carries one request's results from the frontend's loop to a caller on any thread or loop."""

import asyncio
import contextlib
import copy
import threading
from collections.abc import Callable
from queue import SimpleQueue

from camshaft.frontend.outputs import RequestOutput, merge_delta
from camshaft.frontend.service.threads import take_interruptibly


class ResultStream:
    """Holds one delta. If the caller is slow, later ones merge into it: no queue can grow."""

    def __init__(self, final_only: bool = False) -> None:
        self.final_only = final_only
        self._lock = threading.Lock()
        self._delta: RequestOutput | None = None
        self._error: Exception | None = None
        self._wake: Callable[[], object] | None = None
        self.ended = False  # nothing more will be put

    def put(self, delta: RequestOutput) -> None:
        with self._lock:
            if self._delta:
                merge_delta(self._delta, delta)
            else:
                self._delta = delta
            self.ended = delta.finished
            self._wake_if_ready()

    def fail(self, error: Exception) -> None:
        with self._lock:
            self._error = copy.copy(error)  # a copy has its own traceback
            self.ended = True
            self._wake_if_ready()

    def get_blocking(self) -> RequestOutput:
        woken = SimpleQueue[None]()
        while not (delta := self.take_or_register(lambda: woken.put(None))):
            take_interruptibly(woken)
        return delta

    async def get(self) -> RequestOutput:
        loop = asyncio.get_running_loop()
        thread = threading.get_ident()
        woken = asyncio.Event()

        def wake() -> None:
            if threading.get_ident() == thread:
                woken.set()
            else:
                with contextlib.suppress(RuntimeError):  # the caller's loop has closed
                    loop.call_soon_threadsafe(woken.set)

        while not (delta := self.take_or_register(wake)):
            await woken.wait()
            woken.clear()
        return delta

    def take_or_register(self, wake: Callable[[], object]) -> RequestOutput | None:
        """Take the delta. If there is none yet, arrange for `wake` to be called once there is."""
        with self._lock:
            if self._has_delta():
                delta, self._delta = self._delta, None
                return delta
            if self._error:
                raise self._error
            self._wake = wake
            return None

    def _has_delta(self) -> bool:
        return self._delta is not None and (self._delta.finished or not self.final_only)

    def _wake_if_ready(self) -> None:
        if self._wake and (self._error or self._has_delta()):
            wake, self._wake = self._wake, None
            wake()
