"""An API request whose jobs are running: waits for their results, and writes its reply."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial

from camshaft.frontend.apis.bodies import Json, encode, encode_event, encode_in_slices
from camshaft.frontend.apis.neutral.generation import Reply
from camshaft.frontend.apis.response_store import StoredResponse
from camshaft.frontend.outputs import RequestOutput
from camshaft.frontend.service.result_stream import ResultStream
from camshaft.frontend.service.slow_work import INLINE_COST, SlowWork, estimate_cost

Encoder = Callable[[object], bytes]
Deltas = list[tuple[int, RequestOutput]]  # each with the index of its prompt

_SEQUENCES_BETWEEN_YIELDS = 32


class RunningRequest:
    """Whoever starts one must call `abort` when done with it, however it ended."""

    def __init__(
        self, reply: Reply, slow_work: SlowWork, store: Callable[[StoredResponse], Awaitable[None]]
    ) -> None:
        self.reply = reply
        self._slow_work = slow_work
        self._store = store
        self._jobs = reply.jobs
        self._streams = [ResultStream(final_only=not reply.is_streamed) for _ in self._jobs]
        self._to_poll = dict.fromkeys(range(len(self._jobs)))  # prompts that may have a delta
        self._woken = asyncio.Event()
        self._is_heartbeat_due = False

    async def start(self) -> None:
        """Start all of the jobs, or none of them."""
        choices = self.reply.params.n
        try:
            for count, (job, stream) in enumerate(zip(self._jobs, self._streams, strict=True)):
                if count and count * choices % _SEQUENCES_BETWEEN_YIELDS < choices:
                    await asyncio.sleep(0)  # lets other requests' streams go on
                self.reply.engine.start(job, stream)
        except BaseException:
            self.abort()
            raise

    def abort(self) -> None:
        for job in self._jobs:
            self.reply.engine.abort(job.request_id)

    async def whole(self) -> bytes:
        """Wait for every result, and return the reply's body."""
        finished = dict([pair async for deltas in self._deltas() for pair in deltas])
        results = [finished[prompt_index] for prompt_index in sorted(finished)]
        return await self._write(
            list(finished.items()), lambda encode: encode(self.reply.whole(results))
        )

    async def events(self) -> AsyncIterator[bytes]:
        """Yield server-sent events, several at a time."""
        async for deltas in self._deltas():
            events = await self._write(deltas, partial(self._write_deltas, deltas))
            # There may be none, because a parser holds back what could begin a tool call.
            if not events and self._is_heartbeat_due:
                events = self._as_events(self.reply.heartbeat(), encode) or b": waiting\n\n"
            self._is_heartbeat_due = False
            if events:
                yield events

    def request_heartbeat(self) -> None:
        """Make `events` yield now, even if there is no new text."""
        self._is_heartbeat_due = True
        self._woken.set()

    def failure_events(self, error: Exception) -> bytes:
        return self._as_events(self.reply.failure(error), encode)

    def _write_deltas(self, deltas: Deltas, encode: Encoder) -> bytes:
        frames = [frame for pair in deltas for frame in self.reply.frames(*pair)]
        return self._as_events(frames, encode)

    def _as_events(self, frames: list[Json], encode: Encoder) -> bytes:
        if self.reply.framing == "lines":
            return b"".join(encode(frame) + b"\n" for frame in frames)
        if self.reply.framing == "named events":
            return b"".join(encode_event(frame, encode) for frame in frames)
        return b"".join(b"data: %s\n\n" % encode(frame) for frame in frames)

    async def _write(self, deltas: Deltas, write: Callable[[Encoder], bytes]) -> bytes:
        cost = self._estimate_writing_cost(deltas)
        if cost <= INLINE_COST:
            written = write(encode)
        else:
            written = await self._slow_work.run(
                self._jobs[0].urgency, cost, write, encode_in_slices, never_shed=True
            )
        if stored := self.reply.take_stored():  # before the client can ask for it
            await self._store(stored)
        return written

    def _estimate_writing_cost(self, deltas: Deltas) -> int:
        params = self.reply.params
        text_bytes = tokens = logprobs = 0
        for prompt_index, delta in deltas:
            for choice in delta.outputs:
                text_bytes += len(choice.text) if self._jobs[prompt_index].markup.calls else 0
                tokens += len(choice.token_ids)
                logprobs += len(choice.logprobs or ()) * (1 + (params.logprobs or 0))
                if self.reply.will_repeat_prompt(prompt_index, choice):
                    tokens += len(delta.prompt_token_ids)
                    if params.prompt_logprobs is not None:
                        logprobs += len(delta.prompt_token_ids) * (1 + params.prompt_logprobs)
        return estimate_cost(text_bytes=text_bytes, tokens=tokens, logprobs=logprobs)

    async def _deltas(self) -> AsyncIterator[Deltas]:
        """Yield whatever is new, until all prompts finish. For a heartbeat, that may be nothing."""
        unfinished = len(self._jobs)
        while unfinished:
            if not (deltas := self._take_deltas()):
                await self._woken.wait()
                deltas = self._take_deltas()
            yield deltas
            unfinished -= sum(delta.finished for _, delta in deltas)

    def _take_deltas(self) -> Deltas:
        self._woken.clear()
        to_poll = self._to_poll
        self._to_poll = {}
        deltas = []
        for prompt_index in to_poll:
            wake = partial(self._wake, prompt_index)
            if delta := self._streams[prompt_index].take_or_register(wake):
                deltas.append((prompt_index, delta))
                self._to_poll[prompt_index] = None  # it hasn't registered `_wake`, so look again
        return deltas

    def _wake(self, prompt_index: int) -> None:
        self._to_poll[prompt_index] = None
        self._woken.set()
