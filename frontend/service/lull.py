"""Brings about a moment with no request in progress, at which a daemon can restart.

While a lull is sought, new requests are held for the daemon's successor. But priority holds: one
that is more urgent than some live request still runs, or it would wait for all of that bulk work.
So the least urgent work ends first, and the most urgent is held only for its own kind.
"""

import asyncio


class Lull:
    def __init__(self) -> None:
        self._priorities: dict[object, int] = {}  # of the live requests
        self._given_up = asyncio.Event()
        self._given_up.set()
        self.held: set[object] = set()
        self.has_come = False  # from then on, nothing more is read

    @property
    def is_sought(self) -> bool:
        return not self._given_up.is_set()

    def seek(self) -> None:
        self._given_up.clear()

    def give_up(self) -> None:
        self.held.clear()
        self._given_up.set()

    async def admit(self, request: object, priority: int, can_be_held: bool = True) -> None:
        """Return once the request may run in this process. Call `forget` when it has ended."""
        live = self._priorities.values()
        if self.is_sought and can_be_held and not any(priority < each for each in live):
            self.held.add(request)
            await self._given_up.wait()
        self._priorities[request] = priority

    def forget(self, request: object) -> None:
        self.held.discard(request)
        self._priorities.pop(request, None)
