"""The daemon's end of the restart socket: takes an order, and waits for a lull to carry it out."""

import asyncio
import contextlib
import logging
import os
from collections.abc import Callable
from pathlib import Path

import msgspec

from camshaft.frontend.daemon.handover import Greeting, Order
from camshaft.frontend.service.lull import Lull

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.005
_MAX_ORDER_BYTES = 4 << 20


class Restarts:
    def __init__(self, greeting: Greeting, lull: Lull, is_quiet: Callable[[], bool]) -> None:
        self._greeting = greeting
        self._lull = lull
        self._is_quiet = is_quiet
        # Set once a lull has come: the order, and the descriptor of the command's socket.
        self.due: asyncio.Future[tuple[Order, int]] = asyncio.get_running_loop().create_future()

    async def listen(self, path: Path) -> None:
        self._server = await asyncio.start_unix_server(self._serve, path, limit=_MAX_ORDER_BYTES)

    def close(self) -> None:
        self._server.close()
        self.due.cancel()

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(OSError, msgspec.DecodeError):
            writer.write(msgspec.json.encode(self._greeting) + b"\n")
            order = msgspec.json.decode(await reader.readline(), type=Order)
            if self._lull.is_sought:
                problem = "Another restart is under way."
            elif await self._find_lull(order.timeout, reader):
                self.due.set_result((order, os.dup(writer.get_extra_info("socket").fileno())))
                return
            elif self.due.cancelled():
                problem = "The daemon is stopping."
            else:
                logger.warning("The restart has been given up.")
                problem = (
                    f"Requests were still in progress after {order.timeout:g} s, so the daemon "
                    "goes on as it was. Try again, perhaps with a longer --timeout."
                )
            writer.write(msgspec.json.encode(problem) + b"\n")

    async def _find_lull(self, seconds: float, command: asyncio.StreamReader) -> bool:
        logger.info("Restarting, once the live requests have finished.")
        self._lull.seek()
        deadline = asyncio.get_running_loop().time() + seconds
        while not (self.due.done() or command.at_eof()):
            if self._is_quiet():
                self._lull.has_come = True
                return True
            if asyncio.get_running_loop().time() > deadline:
                break
            await asyncio.sleep(_POLL_SECONDS)
        self._lull.give_up()
        return False
