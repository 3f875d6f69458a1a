"""One API request in progress: a job for each of its prompts, and the reply that they feed."""

import asyncio
import uuid
from collections.abc import AsyncIterator, Callable
from functools import partial

from camshaft.errors import InvalidRequestError
from camshaft.frontend.apis.bodies import Json, encode, encode_in_slices
from camshaft.frontend.apis.neutral.generation import Reply
from camshaft.frontend.apis.response_store import ResponseStore
from camshaft.frontend.engine.local_engine import LocalEngine
from camshaft.frontend.engine.request_rules import refuse_more_than_the_queue
from camshaft.frontend.outputs import RequestOutput
from camshaft.frontend.requests.prompts import TokenPrompt
from camshaft.frontend.service.interface import Job
from camshaft.frontend.service.job_lists import check_all
from camshaft.frontend.service.result_stream import ResultStream
from camshaft.frontend.service.turnstile import Urgency

Encoder = Callable[[object], bytes]

# Each choice repeats its prompt's logprobs, so a small request could ask for a reply of gigabytes.
MAX_REPEATED_LOGPROBS = 1 << 22
_QUICK_LOGPROBS = 2048  # a reply with more is built in a thread
_SEQUENCES_BETWEEN_PAUSES = 32


class Exchange:
    """Whoever starts one must call `abort` when done with it, however it ended."""

    def __init__(
        self, engine: LocalEngine, reply: Reply, urgency: Urgency, store: ResponseStore, owner: str
    ) -> None:
        self._engine, self._reply, self._urgency, self._store = engine, reply, urgency, store
        self._owner = owner  # of the response, if it is stored
        self.request = request = reply.request
        # Ids of our own, because clients repeat theirs.
        self._jobs = reply.jobs = [
            Job(
                uuid.uuid4().hex,
                prompt,
                request.params,
                urgency.priority,
                request.queue_timeout,
                urgency.tenant,
                log_id=f"{reply.id}-{index}" if len(request.prompts) > 1 else reply.id,
                markup=request.markup,
                call_openings=request.call_openings,
                call_grammar=request.call_grammar,
                cache_salt=request.cache_salt,
            )
            for index, prompt in enumerate(request.prompts)
        ]
        self._streams = [ResultStream(final_only=not request.stream) for _ in self._jobs]
        self._ready = dict.fromkeys(range(len(self._jobs)))  # prompts that may have news, in order
        self._woken = asyncio.Event()
        self._is_heartbeat_due = False

    async def start(self) -> None:
        choices = self.request.params.n
        if len(self._jobs) > 1:
            refuse_more_than_the_queue(len(self._jobs) * choices, self._engine.info)
        await check_all(self._engine, self._jobs)
        self._refuse_a_huge_reply()
        try:
            for count, (job, stream) in enumerate(zip(self._jobs, self._streams, strict=True)):
                if count and count * choices % _SEQUENCES_BETWEEN_PAUSES < choices:
                    await asyncio.sleep(0)
                self._engine.start(job, stream)
        except BaseException:
            self.abort()
            raise

    def abort(self) -> None:
        for job in self._jobs:
            self._engine.abort(job.request_id)

    def nudge(self) -> None:
        """Make `events` yield now, if only a heartbeat."""
        self._is_heartbeat_due = True
        self._woken.set()

    async def whole(self) -> bytes:
        finished = {prompt: result async for news in self._news() for prompt, result in news}
        results = [finished[prompt] for prompt in sorted(finished)]
        return await self._write(
            list(finished.items()), lambda encode: encode(self._reply.whole(results))
        )

    async def events(self) -> AsyncIterator[bytes]:
        """Server-sent events, several at a time. A parser may hold text back, and leave none."""
        async for news in self._news():
            events = await self._write(news, partial(self._write_news, news))
            if not events and self._is_heartbeat_due:
                events = self._as_events(self._reply.heartbeat(), encode) or b": waiting\n\n"
            self._is_heartbeat_due = False
            if events:
                yield events

    @property
    def end_of_stream(self) -> bytes:
        return self._reply.end_of_stream

    def failure_events(self, error: Exception) -> bytes:
        return self._as_events(self._reply.failure(error), encode)

    def _write_news(self, news: list[tuple[int, RequestOutput]], encode: Encoder) -> bytes:
        frames = [frame for prompt, delta in news for frame in self._reply.frames(prompt, delta)]
        return self._as_events(frames, encode)

    def _as_events(self, frames: list[Json], encode: Encoder) -> bytes:
        pieces = []
        for frame in frames:
            if self._reply.names_events:
                pieces.append(f"event: {frame['type']}\n".encode())
            pieces += b"data: ", encode(frame), b"\n\n"
        return b"".join(pieces)

    async def _write(
        self, news: list[tuple[int, RequestOutput]], write: Callable[[Encoder], bytes]
    ) -> bytes:
        if (size := sum(self._estimate_size(*each) for each in news)) <= _QUICK_LOGPROBS:
            written = write(encode)
        else:
            written = await self._engine.slow_work.run(
                self._urgency, size, write, encode_in_slices, is_owed=True
            )
        if stored := self._reply.take_stored():  # before the client can ask for it
            await self._store.put(self._owner, stored)
        return written

    def _estimate_size(self, prompt: int, result: RequestOutput) -> int:
        """In logprobs, each of which costs about as much as a byte of text does to tokenize."""
        params, size = self.request.params, 0
        for choice in result.outputs:
            size += len(choice.text) if self.request.markup.calls else len(choice.token_ids) // 16
            size += len(choice.logprobs or ()) * (1 + (params.logprobs or 0))
            if self._reply.will_repeat_prompt(prompt, choice):
                size += self._estimate_prompt_size(len(result.prompt_token_ids))
        return size

    def _estimate_prompt_size(self, tokens: int) -> int:
        alternatives = self.request.params.prompt_logprobs
        return tokens // 16 if alternatives is None else tokens * (1 + alternatives)

    def _refuse_a_huge_reply(self) -> None:
        if self.request.params.prompt_logprobs is None or not self._reply.has_prompt_in_each_choice:
            return
        tokens = sum(
            len(job.prompt.token_ids) for job in self._jobs if isinstance(job.prompt, TokenPrompt)
        )
        repeated = (self.request.params.n - 1) * self._estimate_prompt_size(tokens)
        if repeated > MAX_REPEATED_LOGPROBS:
            raise InvalidRequestError(
                f"The choices would repeat {repeated} logprobs of the prompt; the limit is "
                f"{MAX_REPEATED_LOGPROBS}. Ask for those once, with n=1.",
                "n",
            )

    async def _news(self) -> AsyncIterator[list[tuple[int, RequestOutput]]]:
        unfinished = len(self._jobs)
        news = self._take_news()
        while True:
            if not news:
                await self._woken.wait()
                news = self._take_news()
            yield news
            unfinished -= sum(delta.finished for _, delta in news)
            if not unfinished:
                return
            news = self._take_news()

    def _take_news(self) -> list[tuple[int, RequestOutput]]:
        self._woken.clear()
        ready, self._ready, news = self._ready, {}, []
        for prompt in ready:
            if delta := self._streams[prompt].take_or_register(partial(self._wake, prompt)):
                news.append((prompt, delta))
                self._ready[prompt] = None  # it hasn't registered, so look again
        return news

    def _wake(self, prompt: int) -> None:
        self._ready[prompt] = None
        self._woken.set()
