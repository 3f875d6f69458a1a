"""The `Service` that uses a running daemon."""

import asyncio
from collections.abc import Callable, Iterator
from typing import Self

from msgspec.structs import replace

from camshaft.errors import CamshaftError, DaemonError
from camshaft.frontend.remote import protocol
from camshaft.frontend.remote.connection import Connection
from camshaft.frontend.remote.runtime import RuntimeFiles
from camshaft.frontend.requests.prompts import TokenPrompt
from camshaft.frontend.service.interface import (
    CONNECT_SECONDS,
    EngineInfo,
    Job,
    Pooled,
    PoolingJob,
    refuse_duplicate_id,
)
from camshaft.frontend.service.result_stream import ResultStream

_INPUTS_IN_MESSAGE = 1024  # a larger message, or its reply, would hold up the daemon's loop
_CHARACTERS_IN_MESSAGE = 1 << 20


class RemoteEngine:
    def __init__(self, connection: Connection, info: EngineInfo, model: str) -> None:
        self.connection = connection
        self._model = model
        self.info = info
        self._calls: dict[str, int] = {}  # by request id, which only this client need keep unique

    @classmethod
    async def connect(
        cls, name: str, timeout_seconds: float = CONNECT_SECONDS, model: str = ""
    ) -> Self:
        try:
            async with asyncio.timeout(timeout_seconds):
                connection = await Connection.open(RuntimeFiles(name))
                try:
                    joined = await connection.ask(protocol.Join, model, answer=protocol.Joined)
                except BaseException:
                    connection.close()
                    raise
        except TimeoutError:
            problem = f"The daemon {name!r} was not ready within {timeout_seconds:g} s."
            raise DaemonError(f"{problem} See `camshaft status`.") from None
        return cls(connection, joined.info, model)

    async def prepare(self, job: Job) -> None:
        accepted = await self.connection.ask(
            protocol.Prepare, job, self._model, answer=protocol.Accepted
        )
        job.prompt = accepted.prompt

    async def submit(self, job: Job, stream: ResultStream) -> None:
        self.start(job, stream)

    def start(self, job: Job, stream: ResultStream) -> None:
        """Send the job. The daemon prepares it again, and a refusal arrives on the stream."""
        refuse_duplicate_id(job, self._calls)
        prompt = TokenPrompt([])

        def on_reply(reply: protocol.Numbered | CamshaftError) -> None:
            nonlocal prompt
            if isinstance(reply, protocol.Accepted):
                prompt = reply.prompt
                return
            if not isinstance(reply, protocol.Delta) or reply.output.finished:
                self.connection.end(self._calls.pop(job.request_id))
            if isinstance(reply, protocol.Delta):
                delta = reply.output
                delta.request_id = job.request_id
                delta.prompt = prompt.text
                delta.prompt_token_ids = prompt.token_ids
                stream.put(delta)
            elif isinstance(reply, CamshaftError):
                stream.fail(reply)

        call = self.connection.begin(
            protocol.Submit, job, stream.final_only, self._model, listener=on_reply
        )
        self._calls[job.request_id] = call

    async def pool(
        self, job: PoolingJob, on_progress: Callable[[int], None] | None = None
    ) -> list[Pooled]:
        results = []
        for part in _cut_into_messages(job):
            reply = await self.connection.ask(
                protocol.Pool, part, self._model, answer=protocol.PoolResults
            )
            results += reply.results
            if on_progress:
                for each in reply.results:
                    on_progress(len(each.token_ids))
        return results

    def abort(self, request_id: str) -> None:
        if call := self._calls.get(request_id):
            self.connection.send(protocol.AbortCall(call))

    def set_priority(self, request_id: str, priority: int) -> None:
        if call := self._calls.get(request_id):
            self.connection.send(protocol.SetCallPriority(call, priority))

    async def close(self) -> None:
        self.connection.close()


def _cut_into_messages(job: PoolingJob) -> Iterator[PoolingJob]:
    own_queries = job.queries if job.queries and len(job.queries) > 1 else None
    first = size = 0
    for end, given in enumerate(job.inputs, 1):
        size += len(given) + (len(own_queries[end - 1]) if own_queries else 0)
        if end in (first + _INPUTS_IN_MESSAGE, len(job.inputs)) or size > _CHARACTERS_IN_MESSAGE:
            part = replace(job, inputs=job.inputs[first:end], first_index=first)
            part.queries = own_queries[first:end] if own_queries else job.queries
            part.queue_timeout = None if first else job.queue_timeout
            yield part
            first = end
            size = 0
