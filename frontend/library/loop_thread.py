"""A uvloop on a thread of its own, which other threads hand coroutines to.

So the frontend works alike in a script, a notebook and a server, and leaves the caller's loop and
loop policy alone. The thread also parents the child processes, which the kernel would kill if the
thread that started them ended.
"""

import asyncio
import contextlib
import os
import sys
import threading
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import CancelledError, Future
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeVar

from camshaft.errors import EngineDeadError
from camshaft.frontend.service.threads import take_interruptibly

Result = TypeVar("Result")
Work = Callable[[], Coroutine[Any, Any, Result]]


class CallerThread:
    """Lets a coroutine run blocking functions on the thread that waits in `LoopThread.call`."""

    def __init__(self) -> None:
        self._functions = SimpleQueue[Callable[[], object] | None]()

    def post(self, function: Callable[[], object]) -> None:
        """Queue a function. If it raises, `LoopThread.call` cancels the coroutine and raises."""
        self._functions.put(function)

    async def ask(self, function: Callable[[], Result]) -> Result:
        """Like `post`, but wait for the function's result."""
        loop = asyncio.get_running_loop()
        result = asyncio.Future[Result]()
        self.post(lambda: loop.call_soon_threadsafe(result.set_result, function()))
        return await asyncio.shield(result)

    def serve(self) -> None:
        while function := take_interruptibly(self._functions):
            function()

    def stop(self, _: object) -> None:
        self._functions.put(None)


class LoopThread:
    """Does the job of `asyncio.run_coroutine_threadsafe`, without ever losing a Ctrl-C.

    Freeing a task runs the callback of asyncio's weak reference to it, and Python discards a
    `KeyboardInterrupt` that is raised inside one. That function leaves the caller holding the task,
    and the garbage collector may free one on any thread. Here, finished tasks lose that reference.
    The loop would keep one to each async generator too, for a shutdown step that we don't use.
    """

    def __init__(self) -> None:
        import uvloop

        self.end_tasks: Callable[[], Awaitable[None]] = self._cancel_all  # `close` calls it
        self._loop = uvloop.new_event_loop()
        self._loop.set_task_factory(_new_task)
        self._loop.call_soon(lambda: sys.set_asyncgen_hooks(firstiter=None))
        self._tasks: dict[Future[Any], asyncio.Task[Any]] = {}
        self._pid = os.getpid()
        self._lock = threading.RLock()  # no work is handed to the loop once it is told to stop
        self._closed = False
        self._thread = threading.Thread(target=self._run_loop, name="camshaft", daemon=True)
        self._thread.start()

    def run(self, work: Work[Result]) -> Future[Result]:
        """Start `work` without waiting. The returned future can't be cancelled."""
        future: Future[Result] = _new_future()
        self._hand_over(self._begin, work, future)
        return future

    def call(self, work: Work[Result], caller: CallerThread | None = None) -> Result:
        """Run `work` and wait for it. Ctrl-C cancels it, even while it is being handed over."""
        caller = caller or CallerThread()
        future: Future[Result] = _new_future()
        future.add_done_callback(caller.stop)
        try:
            self._hand_over(self._begin, work, future)
            caller.serve()
        except BaseException:
            with contextlib.suppress(EngineDeadError):
                self._hand_over(self._cancel, future)
            raise
        return future.result()

    async def call_from_loop(self, work: Work[Result]) -> Result:
        """Like `call`, but for a coroutine on another loop. Cancelling that cancels the work."""
        future = self.run(work)
        try:
            return await asyncio.wrap_future(future)
        except asyncio.CancelledError:
            with contextlib.suppress(EngineDeadError):
                self._hand_over(self._cancel, future)
            raise

    def close(self) -> None:
        if os.getpid() != self._pid:
            return
        with self._lock:
            if not self._closed:
                self._closed = True
                self._loop.call_soon_threadsafe(self._loop.stop)
        if threading.current_thread() is not self._thread:  # the garbage collector runs anywhere
            self._thread.join()

    def _hand_over(self, callback: Callable[..., None], *arguments: Any) -> None:
        with self._lock:
            if self._closed:
                raise EngineDeadError("The engine is closed. Start a new one.")
            if os.getpid() != self._pid:
                problem = "An engine can't be used after a fork. Start one in this process."
                raise EngineDeadError(problem)
            self._loop.call_soon_threadsafe(callback, *arguments)

    def _begin(self, work: Work[Result], future: Future[Result]) -> None:
        self._tasks[future] = self._loop.create_task(work())
        self._tasks[future].add_done_callback(partial(self._settle, future))

    def _cancel(self, future: Future[Any]) -> None:
        if task := self._tasks.get(future):
            task.cancel()

    def _settle(self, future: Future[Result], task: asyncio.Task[Result]) -> None:
        del self._tasks[future]
        if error := CancelledError() if task.cancelled() else task.exception():
            future.set_exception(error)
        else:
            future.set_result(task.result())

    def _run_loop(self) -> None:
        self._loop.run_forever()
        self._loop.run_until_complete(self._shut_down())
        self._loop.close()

    async def _shut_down(self) -> None:
        tasks = asyncio.all_tasks() - {asyncio.current_task()}
        await self.end_tasks()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def _cancel_all(self) -> None:
        for task in asyncio.all_tasks() - {asyncio.current_task()}:
            task.cancel()


def _new_task(loop: asyncio.AbstractEventLoop, work: Any, **options: Any) -> asyncio.Task[Any]:
    task = asyncio.Task(work, loop=loop, **options)
    task.add_done_callback(asyncio._unregister_task)  # despite its name, asyncio documents it
    return task


def _new_future() -> Future[Any]:
    future = Future[Any]()
    future.set_running_or_notify_cancel()  # so that only the loop's thread can settle it
    return future
