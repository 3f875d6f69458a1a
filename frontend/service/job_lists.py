"""Runs a list of jobs of any length, without overflowing the engine's queue."""

import asyncio
from collections.abc import Callable

from camshaft.errors import InvalidRequestError
from camshaft.frontend.outputs import RequestOutput
from camshaft.frontend.service.interface import EngineInfo, Job, Service
from camshaft.frontend.service.result_stream import ResultStream


def sequences_to_keep_open(info: EngineInfo) -> int:
    """How many sequences one caller should have in the engine at a time.

    Enough to refill every slot at once, but few enough to leave room in the queue for others.
    """
    return max(min(2 * info.max_num_seqs, info.max_waiting_requests // 2), 1)


async def check_all(service: Service, jobs: list[Job]) -> None:
    for index, job in enumerate(jobs):
        try:
            job.prompt = await service.check(job)
        except InvalidRequestError as error:
            raise name_the_prompt(error, index, len(jobs)) from None
        if index + 1 < len(jobs):
            await asyncio.sleep(0)  # other callers' streams go on


async def run_jobs(
    service: Service, jobs: list[Job], on_result: Callable[[RequestOutput], None]
) -> list[RequestOutput]:
    """All jobs are checked before any starts. If one fails, the rest are aborted."""
    await check_all(service, jobs)
    results: dict[str, RequestOutput] = {}
    queue = iter(sorted(jobs, key=lambda job: job.priority))

    async def take_jobs() -> None:
        for job in queue:
            stream = ResultStream(final_only=True)
            try:
                service.start(job, stream)
                results[job.request_id] = await stream.get()
            finally:
                if not stream.ended:
                    service.abort(job.request_id)
            on_result(results[job.request_id])

    most_choices = max((job.params.n for job in jobs), default=1)
    lanes = min(max(sequences_to_keep_open(service.info) // most_choices, 1), len(jobs))
    tasks = [asyncio.create_task(take_jobs()) for _ in range(lanes)]
    try:
        await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
    return [results[job.request_id] for job in jobs]


def name_the_prompt(error: InvalidRequestError, index: int, total: int) -> InvalidRequestError:
    return InvalidRequestError(f"At index {index}: {error}", error.param) if total > 1 else error
