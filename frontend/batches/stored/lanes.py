"""Limits what the batches of one priority have in the engine, so that they don't fill its queue."""

import asyncio

from camshaft.frontend.batches.work_file import Request

_BYTES_IN_LANE = 1 << 18  # a longer line takes several, which bounds their memory


class Lanes:
    """A weighted first-come semaphore over the sequences in flight.

    Batches take turns, since each waits with one line at a time.
    """

    def __init__(self, count: int) -> None:
        self.count = self._free = count
        self._turn, self._freed = asyncio.Lock(), asyncio.Event()

    async def take(self, request: Request) -> int:
        """Returns how many it took."""
        needed = max(request.sequences, len(request.entry.body) // _BYTES_IN_LANE)
        needed = min(needed, self.count)
        async with self._turn:
            while self._free < needed:
                self._freed.clear()
                await self._freed.wait()
            self._free -= needed
        return needed

    def give_back(self, count: int) -> None:
        self._free += count
        self._freed.set()
