"""Has the worker compile a job's grammars before the job starts, so that a bad one is a 400."""

import asyncio
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from camshaft.config import EngineConfig
from camshaft.errors import InvalidRequestError
from camshaft.frontend.engine.recovery.supervisor import Supervisor
from camshaft.frontend.engine.replicas.cluster import Cluster
from camshaft.frontend.service.interface import Job, Urgency
from camshaft.frontend.service.slow_work import FairQueue
from camshaft.frontend.text.answers.strict import explain_error
from camshaft.protocol.messages import MAX_COMPILE_SECONDS, Grammar, GrammarCompiled, GrammarCost

_CACHED_RESULTS = 128  # fewer than the worker keeps
_MODERATE_CHARACTERS = 8192
_MAX_OVERDUE = 2


class GrammarChecks:
    def __init__(
        self,
        config: EngineConfig,
        supervisor: Supervisor | Cluster,
        explain_stop: Callable[[], Exception],
    ) -> None:
        self._supervisor = supervisor
        self._explain_stop = explain_stop
        # Two queues, so that an everyday schema doesn't wait for a huge one of its own priority.
        self._moderate = FairQueue("schemas and grammars", config)
        self._large = FairQueue("schemas and grammars", config)
        self._results: OrderedDict[Grammar, GrammarCompiled] = OrderedDict()
        self._overdue: set[asyncio.Task[Any]] = set()  # timed out, but the worker is still at them

    async def check_job(self, job: Job) -> GrammarCost:
        """Return the cost of the job's grammars. Raise if one can't be used."""
        constraint = job.params.structured_outputs
        grammars = [constraint.to_grammar()] if constraint else []
        grammars += [Grammar("calls", job.call_grammar)] if job.call_grammar else []
        costs = [await self._check(grammar, job.urgency) for grammar in grammars]
        return GrammarCost(
            sum(cost.compile_seconds for cost in costs), sum(cost.mask_seconds for cost in costs)
        )

    async def _check(self, grammar: Grammar, urgency: Urgency) -> GrammarCost:
        compiled = self._results.get(grammar) or await self._compile_in_turn(grammar, urgency)
        self._remember(grammar, compiled)
        if compiled.error and grammar.kind == "calls":
            raise explain_error(grammar.source, compiled.error)
        if compiled.error:
            what = "schema" if grammar.kind == "json" else grammar.kind
            problem = f"The {what} can't be used: {compiled.error}"
            raise InvalidRequestError(problem, "structured_outputs")
        return compiled.cost

    async def _compile_in_turn(self, grammar: Grammar, urgency: Urgency) -> GrammarCompiled:
        size = len(grammar.source)
        queue = self._moderate if size <= _MODERATE_CHARACTERS else self._large
        await queue.enter(urgency, size)
        if compiled := self._results.get(grammar):  # a request ahead of this one had the same
            queue.leave(urgency)
            return compiled

        # The worker can't stop compiling, so the turn goes on even if this request is given up.
        turn = asyncio.create_task(self._compile(grammar, urgency, queue))
        if (compiled := await asyncio.shield(turn)) is None:
            raise self._explain_stop()
        return compiled

    async def _compile(
        self, grammar: Grammar, urgency: Urgency, queue: FairQueue
    ) -> GrammarCompiled | None:
        compiling = asyncio.create_task(self._supervisor.compile_grammar(grammar, urgency))
        if await self._ends_in_time(compiling):
            queue.leave(urgency)
            compiled = compiling.result()
            return self._remember(grammar, compiled) if compiled else None
        if len(self._overdue) < _MAX_OVERDUE:
            self._overdue.add(compiling)
            compiling.add_done_callback(self._overdue.discard)
            queue.leave(urgency)
        else:  # enough of the worker's threads are taken: the next in line waits for this one
            compiling.add_done_callback(lambda _: queue.leave(urgency))
        too_slow = GrammarCompiled(0, f"it takes over {MAX_COMPILE_SECONDS:g} s to compile.")
        return self._remember(grammar, too_slow)

    async def _ends_in_time(self, compiling: asyncio.Task[Any]) -> bool:
        """Wait for the compilation, not counting the time in which the model is loaded."""
        supervisor = self._supervisor
        while True:
            epoch = supervisor.epoch
            await asyncio.wait([compiling], timeout=MAX_COMPILE_SECONDS)
            if compiling.done():
                return True
            if epoch is not None and supervisor.epoch == epoch:
                return False

    def _remember(self, grammar: Grammar, compiled: GrammarCompiled) -> GrammarCompiled:
        self._results[grammar] = compiled
        self._results.move_to_end(grammar)
        if len(self._results) > _CACHED_RESULTS:
            self._results.popitem(last=False)
        return compiled
