"""Has the worker compile a request's grammar before the request is sent."""

import asyncio
from collections import OrderedDict

from camshaft.config import EngineConfig
from camshaft.errors import InvalidRequestError, OverloadedError
from camshaft.frontend.engine.recovery.supervisor import Supervisor
from camshaft.protocol.messages import Grammar

_REMEMBERED = 128  # fewer than the worker keeps


class GrammarChecks:
    def __init__(self, config: EngineConfig, supervisor: Supervisor) -> None:
        self._config, self._supervisor = config, supervisor
        self._waiting = 0
        self._compiled: OrderedDict[Grammar, int] = OrderedDict()  # and after how many restarts

    async def check(self, grammar: Grammar) -> None:
        """The worker answers only between steps, so grammars that are known to be good skip it."""
        if self._compiled.get(grammar) != self._supervisor.restarts:
            await self._compile(grammar)
        self._compiled[grammar] = self._supervisor.restarts
        self._compiled.move_to_end(grammar)
        if len(self._compiled) > _REMEMBERED:
            self._compiled.popitem(last=False)

    async def _compile(self, grammar: Grammar) -> None:
        what = "schema" if grammar.kind == "json" else grammar.kind
        if self._waiting >= self._config.max_waiting_requests:
            raise OverloadedError("Too many schemas are waiting to be compiled. Try again later.")
        self._waiting += 1
        try:
            async with asyncio.timeout(seconds := self._config.step_timeout_seconds):
                problem = await self._supervisor.compile_grammar(grammar)
        except TimeoutError:
            raise OverloadedError(f"The {what} wasn't compiled within {seconds:g} s.") from None
        finally:
            self._waiting -= 1
        if problem:
            raise InvalidRequestError(f"The {what} can't be used: {problem}", "structured_outputs")
