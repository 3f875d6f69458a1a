"""One API request in progress: a job for each of its prompts, and the reply that they feed."""

import asyncio
import uuid
from collections.abc import AsyncIterator
from functools import partial

from camshaft.frontend.apis.bodies import Json
from camshaft.frontend.apis.openai.replies import Reply
from camshaft.frontend.apis.openai.requests import ApiRequest
from camshaft.frontend.engine.request_rules import refuse_more_than_the_queue
from camshaft.frontend.outputs import RequestOutput
from camshaft.frontend.service.interface import Job, Service
from camshaft.frontend.service.job_lists import check_all
from camshaft.frontend.service.result_stream import ResultStream

_QUICK_LOGPROBS = 256  # a reply with more scored positions is built in a thread


class Exchange:
    """Whoever starts one must call `abort` when done with it, however it ended."""

    def __init__(self, service: Service, request: ApiRequest, reply: Reply) -> None:
        self.request, self._service, self._reply = request, service, reply
        # Ids of our own, because clients repeat theirs.
        self._jobs = [
            Job(
                uuid.uuid4().hex,
                prompt,
                request.params,
                request.priority or 0,
                request.queue_timeout,
                request.tenant,
                log_id=f"{reply.id}-{index}" if len(request.prompts) > 1 else reply.id,
            )
            for index, prompt in enumerate(request.prompts)
        ]
        self._streams = [ResultStream(final_only=not request.stream) for _ in self._jobs]
        self._ready = dict.fromkeys(range(len(self._jobs)))  # prompts that may have news, in order
        self._woken = asyncio.Event()

    async def start(self) -> None:
        if len(self._jobs) > 1:
            refuse_more_than_the_queue(len(self._jobs) * self.request.params.n, self._service.info)
        await check_all(self._service, self._jobs)
        try:
            for job, stream in zip(self._jobs, self._streams, strict=True):
                self._service.start(job, stream)
        except BaseException:
            self.abort()
            raise

    def abort(self) -> None:
        for job in self._jobs:
            self._service.abort(job.request_id)

    def nudge(self) -> None:
        """Make `chunks` yield now, if only an empty list, so that a keep-alive can be sent."""
        self._woken.set()

    async def whole(self) -> Json:
        finished = {prompt: result async for news in self._news() for prompt, result in news}
        results = [finished[prompt] for prompt in sorted(finished)]
        if sum(map(_count_logprobs, results)) > _QUICK_LOGPROBS:
            return await asyncio.to_thread(self._reply.whole, results)
        return self._reply.whole(results)

    async def chunks(self) -> AsyncIterator[list[Json]]:
        async for news in self._news():
            yield [chunk for prompt, delta in news for chunk in self._reply.chunks(prompt, delta)]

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


def _count_logprobs(result: RequestOutput) -> int:
    prompt = len(result.prompt_logprobs or ())
    return sum(prompt + len(choice.logprobs or ()) for choice in result.outputs)
