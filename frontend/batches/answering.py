"""Gets one line answered, however long the queue is."""

import asyncio
from collections.abc import Awaitable, Callable

from camshaft.errors import OverloadedError
from camshaft.frontend.batches.records import Entry, Result, make_result

# Takes a route and a JSON body. Returns a status and a JSON body.
Answer = Callable[[str, bytes], Awaitable[tuple[int, bytes]]]

_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.1, 5.0


async def answer_entry(entry: Entry, answer: Answer) -> Result:
    """Raises only if the engine is gone."""
    pause = _FIRST_PAUSE_SECONDS
    while True:
        try:
            return make_result(entry, *await answer(entry.route, entry.body))
        except OverloadedError:  # no fault of the line's
            await asyncio.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
