"""What the daemon does for each kind of call."""

import asyncio
import uuid
from collections.abc import AsyncGenerator, Awaitable, Callable
from dataclasses import replace
from functools import partial

from camshaft.frontend.apis.openai.api import OpenAIApi
from camshaft.frontend.apis.priorities import Allowance
from camshaft.frontend.daemon.gateway import CallState
from camshaft.frontend.remote import protocol
from camshaft.frontend.requests import checks
from camshaft.frontend.service.interface import MAX_REQUEST_ID_LENGTH
from camshaft.frontend.service.result_stream import ResultStream
from camshaft.frontend.service.status import Status
from camshaft.protocol.messages import Tenant

Replies = AsyncGenerator[protocol.ToClient, None]


class Calls:
    def __init__(self, measure_status: Callable[[], Awaitable[Status]]) -> None:
        self._measure_status = measure_status
        self.api: asyncio.Future[OpenAIApi] = asyncio.get_running_loop().create_future()

    async def handle(self, message: protocol.Call, state: CallState) -> Replies:
        call = message.call
        if isinstance(message, protocol.AskStatus):
            yield protocol.StatusReport(call, await self._measure_status())
            return
        api = await asyncio.shield(self.api)
        if isinstance(message, protocol.Join):
            yield protocol.Joined(call, api.engine.info)
        elif isinstance(message, protocol.Check):
            yield protocol.Accepted(call, await api.engine.check(message.job))
        elif isinstance(message, protocol.AskApi):
            fields = (
                message.route,
                message.body,
                Allowance(message.default_priority, tenant=state.tenant),
            )
            yield protocol.ApiAnswer(call, *await api.answer(*fields, state.abort_with))
        else:
            job, stream = message.job, ResultStream(message.final_only)
            checks.queue_timeout(job.queue_timeout)
            # Each client chooses its ids alone, so the engine gets one of our own.
            job.log_id, job.request_id = job.request_id[:MAX_REQUEST_ID_LENGTH], uuid.uuid4().hex
            job.tenant = Tenant(state.tenant)
            job.prompt = await api.engine.check(job)
            job.priority = job.priority if state.new_priority is None else state.new_priority
            api.engine.start(job, stream)
            state.set_priority = partial(api.engine.set_priority, job.request_id)
            state.abort_with(partial(api.engine.abort, job.request_id))
            yield protocol.Accepted(call, job.prompt)
            while True:
                delta = await stream.get()
                yield protocol.Delta(call, replace(delta, prompt=None, prompt_token_ids=[]))
                if delta.finished:
                    return
