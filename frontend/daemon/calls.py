"""What the daemon does for each kind of call that comes over its local socket."""

import asyncio
import uuid
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import msgspec

from camshaft.errors import InvalidRequestError, ModelError
from camshaft.frontend.apis.api import Api, Caller
from camshaft.frontend.apis.errors import status_and_message
from camshaft.frontend.apis.keys import Allowance
from camshaft.frontend.batches.stored.batches import StoredBatches
from camshaft.frontend.daemon.gateway import Aborted, CallState
from camshaft.frontend.engine.engines import Choice, Engines, ServedModel
from camshaft.frontend.engine.local_engine import LocalEngine
from camshaft.frontend.outputs import CompletionOutput, RequestOutput, split_delta
from camshaft.frontend.remote import protocol
from camshaft.frontend.requests import checks
from camshaft.frontend.requests.prompts import TokenPrompt
from camshaft.frontend.service.interface import MAX_REQUEST_ID_LENGTH, ModelTask, Urgency
from camshaft.frontend.service.lull import Lull
from camshaft.frontend.service.result_stream import ResultStream
from camshaft.frontend.service.status import Status
from camshaft.protocol.messages import Tenant

_MOST_LOGPROBS_IN_MESSAGE = 1024  # positions. Encoding more would hold up the loop

Replies = AsyncGenerator[protocol.ToClient, None]
_ForModel = protocol.Join | protocol.SetLoaded | protocol.Prepare | protocol.Submit | protocol.Pool


class Calls:
    def __init__(
        self, measure_status: Callable[[], Awaitable[Status]], batches: StoredBatches, lull: Lull
    ) -> None:
        self._lull = lull
        self._measure_status = measure_status
        self._batches = batches
        self.api: asyncio.Future[Api] = asyncio.get_running_loop().create_future()

    async def handle(self, message: protocol.Call, state: CallState) -> Replies:
        call = message.call
        if isinstance(message, protocol.AskStatus):
            yield protocol.StatusReport(call, await self._measure_status())
            return
        if isinstance(message, protocol.AskBatches):
            for id in message.cancel:
                await self._batches.cancel(None, id)
            ended = await self._batches.latest_ended(message.most_ended)
            yield protocol.BatchList(call, [*ended, *self._batches.unfinished()])
            return
        if isinstance(message, protocol.ExportBatch):
            async with aclosing(self._batches.export(None, message.id)) as pieces:
                async for piece in pieces:
                    yield protocol.BatchRecords(call, piece)
                    await state.unless_aborted(asyncio.sleep(0))  # the client may have left
            yield protocol.BatchRecords(call, b"")
            return
        api = await asyncio.shield(self.api)  # the other calls wait until the daemon is ready
        if isinstance(message, protocol.AskApi):
            allowance = Allowance(message.default_priority, tenant=state.tenant)
            choose = partial(_choose_as_before, api.engines, state.client_memory)
            caller = Caller(allowance=allowance, choose=choose, batch_line=message.name)
            caller.admit = partial(self._lull.admit, state)
            answer = api.answer(message.route, message.body, caller)
            yield protocol.ApiAnswer(call, *await state.unless_aborted(answer))
            return
        if isinstance(message, protocol.ReplaceReplica):
            if not api.engines.cluster:
                raise InvalidRequestError("The daemon was started without --data-parallel-size.")
            await state.unless_aborted(api.engines.cluster.replace(message.number))
            yield protocol.StatusReport(call, await self._measure_status())
            return
        if isinstance(message, protocol.AddAdapter):
            await state.unless_aborted(
                api.engines.add_adapter(message.name, message.source, message.base)
            )
            yield protocol.StatusReport(call, await self._measure_status())
            return
        model, adapter = await _find_model(api, message)
        if isinstance(message, protocol.SetLoaded) and adapter and not message.is_loaded:
            api.engines.remove_adapter(message.model)
            yield protocol.StatusReport(
                call, msgspec.structs.replace(await self._measure_status(), models=[])
            )
            return
        if isinstance(message, protocol.Prepare | protocol.Submit | protocol.Pool):
            message.job.adapter = adapter
        if isinstance(message, protocol.SetLoaded):
            await state.unless_aborted(_set_loaded(api.engines, model, message))
            status = await self._measure_status()
            status.models = [each for each in status.models if each.name == model.name]
            yield protocol.StatusReport(call, status)
            return
        engine = await api.engines.open(model)
        if isinstance(message, protocol.Join):
            yield protocol.Joined(call, engine.info)
            return
        try:
            async for reply in self._run(engine, message, state):
                yield reply
        except InvalidRequestError as error:
            code, _ = status_and_message(error)
            api.engines.refusals.note(code, error, model.name, tenant=state.tenant)
            raise

    async def _run(
        self,
        engine: LocalEngine,
        message: protocol.Prepare | protocol.Submit | protocol.Pool,
        state: CallState,
    ) -> Replies:
        message.job.tenant = Tenant(state.tenant)
        if isinstance(message, protocol.Prepare):
            await state.unless_aborted(engine.prepare(message.job))
            yield _accepted(message)
            return
        with suppress(Aborted):  # what follows notices that too
            await state.unless_aborted(self._lull.admit(state, message.job.priority))
        if isinstance(message, protocol.Pool):
            job = message.job
            job.id = job.id[:MAX_REQUEST_ID_LENGTH]
            checks.queue_timeout(job.queue_timeout)
            yield protocol.PoolResults(message.call, await state.unless_aborted(engine.pool(job)))
        else:
            async for reply in _run_job(engine, message, state):
                yield reply


async def _find_model(api: Api, message: _ForModel) -> Choice:
    task: ModelTask = "generate"
    if isinstance(message, protocol.Pool):
        task = "embed" if message.job.queries is None else "score"
    try:
        _, found, tier = await api.find_model(message.model, task)
    except InvalidRequestError as error:
        raise ModelError(str(error)) from None
    if tier:
        raise ModelError(f"{message.model} names a tier. Leave that out, and pass a priority.")
    return found


async def _choose_as_before(engines: Engines, earlier: dict[str, Any], name: str) -> Choice | None:
    """A client's batch lines keep the adapter that a name had for the first of them."""
    if name not in earlier and (found := engines.choose(name)) and found.adapter:
        earlier[name] = found
    return earlier.get(name) or engines.choose(name)


async def _set_loaded(engines: Engines, model: ServedModel, message: protocol.SetLoaded) -> None:
    if not message.is_loaded:
        await engines.unload(model)
        return
    engine = await engines.open(model, retries=True)
    await engine.load(Urgency())
    engines.set_keep_alive(model, message.keep_alive)


async def _run_job(engine: LocalEngine, message: protocol.Submit, state: CallState) -> Replies:
    job = message.job
    stream = ResultStream(message.final_only)
    checks.queue_timeout(job.queue_timeout)
    # Each client chooses its ids alone, so the engine gets one of our own.
    job.log_id = job.request_id[:MAX_REQUEST_ID_LENGTH]
    job.request_id = uuid.uuid4().hex
    try:
        await state.unless_aborted(engine.prepare(job))
    except Aborted:
        choices = [CompletionOutput(n, finish_reason="abort") for n in range(job.params.n)]
        yield protocol.Delta(message.call, RequestOutput("", None, [], choices, finished=True))
        return
    job.priority = job.priority if state.new_priority is None else state.new_priority
    engine.start(job, stream)
    state.set_priority = partial(engine.set_priority, job.request_id)
    state.abort_with(partial(engine.abort, job.request_id))
    yield _accepted(message)
    while True:
        delta = replace(await stream.get(), prompt=None, prompt_token_ids=[])
        for piece in split_delta(delta, _MOST_LOGPROBS_IN_MESSAGE):
            yield protocol.Delta(message.call, piece)
            if piece is not delta:
                await asyncio.sleep(0)
        if delta.finished:
            return


def _accepted(message: protocol.Prepare | protocol.Submit) -> protocol.Accepted:
    assert isinstance(message.job.prompt, TokenPrompt)
    prompt = message.job.prompt
    pictures = [each.without_pixels() for each in prompt.pictures]
    return protocol.Accepted(message.call, msgspec.structs.replace(prompt, pictures=pictures))
