"""Keeps work that grows with a request's size off the event loop, and in order of priority."""

import asyncio
from collections.abc import Callable
from typing import Any, TypeVar

from camshaft.config import EngineConfig
from camshaft.frontend.service.threads import in_background
from camshaft.frontend.service.turnstile import Turnstile, Urgency

Result = TypeVar("Result")

# Sizes are bytes of text to tokenize, or whatever takes about as long.
_QUICK = 2048  # a millisecond: less than a thread would cost
_MODERATE = 1 << 17


class SlowWork:
    def __init__(self, config: EngineConfig) -> None:
        # Two queues, so that an everyday request doesn't wait for a huge one of its own priority.
        self._moderate, self._large = (
            Turnstile("large requests", config.max_waiting_requests, config.bulk_priority)
            for _ in range(2)
        )

    async def run(
        self,
        urgency: Urgency,
        size: int,
        function: Callable[..., Result],
        *arguments: Any,
        is_owed: bool = False,
    ) -> Result:
        """`function` shares the GIL with the loop, so no single C call in it may take long.

        Work that `is_owed`, such as writing a finished answer, is never shed.
        """
        if size <= _QUICK:
            return function(*arguments)
        turnstile = self._moderate if size <= _MODERATE else self._large
        await turnstile.enter(urgency, min(size, 64 << 20), is_owed)

        def leave(finished: asyncio.Future[Result]) -> None:
            turnstile.leave(urgency)
            if not finished.cancelled():
                finished.exception()  # if the caller was cancelled, nobody else will look

        # The thread runs on even if the caller is cancelled, so it keeps its turn until it ends.
        running = asyncio.ensure_future(in_background(function, *arguments))
        running.add_done_callback(leave)
        return await asyncio.shield(running)
