"""The `Service` behind an `LLM` or an `AsyncLLM`, as callers on any thread use it."""

import asyncio
import contextlib
import sys
import uuid
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from functools import partial
from typing import Any

from camshaft.errors import ConfigError, EngineDeadError
from camshaft.frontend.library.loop_thread import LoopThread
from camshaft.frontend.lora_request import check_lora_request
from camshaft.frontend.outputs import RequestOutput
from camshaft.frontend.requests import checks
from camshaft.frontend.requests.prompts import Prompt, TokenPrompt
from camshaft.frontend.sampling_params import SamplingParams
from camshaft.frontend.service.feeder import Feeder, window_size
from camshaft.frontend.service.interface import MAX_REQUEST_ID_LENGTH, Job, Service, prepare_all
from camshaft.frontend.service.result_stream import ResultStream


class Session:
    service: Service

    def __init__(self, open_service: Callable[[], Awaitable[Service]]) -> None:
        if sys.platform != "linux":
            raise ConfigError("Camshaft runs only on Linux. Elsewhere, use WSL 2 or a container.")
        self.loop = LoopThread()

        async def open_it() -> None:
            self.service = await open_service()
            self.loop.end_tasks = self.service.close  # they then fail with the service's error

        try:
            self.loop.call(open_it)
        except BaseException:
            self.close()
            raise

    def make_job(
        self,
        prompt: Prompt,
        params: Any,
        priority: Any,
        queue_timeout: Any,
        request_id: Any = None,
        lora_request: Any = None,
    ) -> Job:
        """Check and copy the caller's values on the caller's thread."""
        if params is None:
            params = SamplingParams(**self.service.info.sampling_defaults)
        elif not isinstance(params, SamplingParams):
            checks.refuse("sampling_params", params, "a SamplingParams")
        if request_id is None:
            request_id = uuid.uuid4().hex
        elif len(checks.text("request_id", request_id)) > MAX_REQUEST_ID_LENGTH:
            checks.refuse("request_id", request_id, f"at most {MAX_REQUEST_ID_LENGTH} characters")
        priority = checks.priority(priority)
        queue_timeout = checks.queue_timeout(queue_timeout)
        return Job(
            request_id,
            prompt,
            params.clone(),
            priority,
            queue_timeout,
            lora_request=check_lora_request(lora_request),
        )

    async def run_jobs(
        self, jobs: list[Job], on_result: Callable[[RequestOutput], None]
    ) -> list[RequestOutput]:
        """Run any number of jobs, the most urgent first. If one fails, the rest are aborted."""
        service = self.service
        results: dict[str, RequestOutput] = {}

        async def run_job(job: Job) -> None:
            stream = ResultStream(final_only=True)
            try:
                if isinstance(job.prompt, TokenPrompt):
                    service.start(job, stream)
                else:
                    await service.submit(job, stream)
                results[job.request_id] = await stream.get()
            finally:
                if not stream.ended:
                    service.abort(job.request_id)
            on_result(results[job.request_id])

        await prepare_all(service, jobs, keeps_pictures=False)
        # The list has a window of its own, because its jobs may have any mix of priorities.
        async with Feeder(window_size(service.info)).feed() as feed:
            for job in sorted(jobs, key=lambda job: job.priority):
                await feed.start(partial(run_job, job), job.params.n)
        return [results[job.request_id] for job in jobs]

    def set_priority(self, request_id: Any, priority: Any) -> Future[None]:
        request_id = checks.text("request_id", request_id)
        priority = checks.priority(priority)

        async def set_it() -> None:
            self.service.set_priority(request_id, priority)

        return self.loop.run(set_it)

    def start(self, job: Job, stream: ResultStream) -> Callable[[], None]:
        """Submit without waiting, and return a function that aborts. Refusals go to the stream."""
        accepted = False
        submitting: asyncio.Task[Any] | None = None

        async def submit() -> None:
            nonlocal accepted, submitting
            submitting = asyncio.current_task()
            try:
                await self.service.submit(job, stream)
            except Exception as error:
                stream.fail(error)
            else:
                accepted = True

        async def abandon() -> None:
            if not accepted and submitting:  # it may still be waiting to be tokenized
                submitting.cancel()
            elif accepted and not stream.ended:  # after its end, the id may belong to a new request
                self.service.abort(job.request_id)

        def abandon_from_any_thread() -> None:
            if not stream.ended:
                with contextlib.suppress(EngineDeadError):
                    self.loop.run(abandon)

        try:
            self.loop.run(submit)
        except BaseException:  # Ctrl-C, perhaps after the job was handed over
            abandon_from_any_thread()
            raise
        return abandon_from_any_thread

    def close(self) -> None:
        self.loop.close()
