"""The asyncio interface."""

import asyncio
from collections.abc import AsyncGenerator, Iterable, Sequence
from typing import Self

from camshaft.frontend.library.handle import EngineHandle
from camshaft.frontend.library.pooling import as_embeddings, as_scores, make_pooling_job
from camshaft.frontend.lora_request import LoRARequest
from camshaft.frontend.outputs import (
    EmbeddingRequestOutput,
    RequestOutput,
    ScoringRequestOutput,
    accumulate,
)
from camshaft.frontend.pooling_params import PoolingParams
from camshaft.frontend.requests.prompts import (
    Messages,
    PromptLike,
    parse_inputs,
    parse_prompt,
    parse_texts,
)
from camshaft.frontend.sampling_params import RequestOutputKind, SamplingParams
from camshaft.frontend.service.interface import Pooled, PoolingJob
from camshaft.frontend.service.result_stream import ResultStream


class AsyncLLM(EngineHandle):
    """A model loaded in child processes, usable from any event loop.

    The constructor blocks until the model is ready. `settings` are listed in docs/settings.md.
    """

    async def generate(
        self,
        prompt: PromptLike | Messages,
        sampling_params: SamplingParams | None = None,
        request_id: str | None = None,
        *,
        lora_request: LoRARequest | None = None,
        priority: int = 0,
        queue_timeout: float | None = None,
    ) -> AsyncGenerator[RequestOutput, None]:
        """Yield results as `output_kind` says. Cancelling or closing this aborts the request."""
        job = self._session.make_job(
            parse_prompt(prompt), sampling_params, priority, queue_timeout, request_id, lora_request
        )
        kind = job.params.output_kind
        stream = ResultStream(final_only=kind is RequestOutputKind.FINAL_ONLY)
        abandon = self._session.start(job, stream)
        result = None
        try:
            while not (result and result.finished):
                delta = await stream.get()
                result = (
                    accumulate(result, delta) if kind is RequestOutputKind.CUMULATIVE else delta
                )
                yield result
        finally:
            abandon()

    async def embed(
        self,
        prompts: PromptLike | Sequence[PromptLike],
        *,
        pooling_params: PoolingParams | None = None,
        truncate_prompt_tokens: int | None = None,
        lora_request: LoRARequest | None = None,
        priority: int = 0,
        queue_timeout: float | None = None,
    ) -> list[EmbeddingRequestOutput]:
        """Embed as `LLM.embed` does. Cancelling this aborts the request."""
        options = pooling_params, truncate_prompt_tokens, priority, queue_timeout, lora_request
        job = make_pooling_job(parse_inputs("prompts", prompts), None, *options)
        return as_embeddings(job, await self._pool(job))

    async def score(
        self,
        data_1: str | Sequence[str],
        data_2: str | Sequence[str],
        *,
        pooling_params: PoolingParams | None = None,
        truncate_prompt_tokens: int | None = None,
        lora_request: LoRARequest | None = None,
        priority: int = 0,
        queue_timeout: float | None = None,
    ) -> list[ScoringRequestOutput]:
        """Score as `LLM.score` does. Cancelling this aborts the request."""
        options = pooling_params, truncate_prompt_tokens, priority, queue_timeout, lora_request
        job = make_pooling_job(
            parse_texts("data_2", data_2), parse_texts("data_1", data_1), *options
        )
        return as_scores(job, await self._pool(job))

    async def _pool(self, job: PoolingJob) -> list[Pooled]:
        session = self._session
        return await session.loop.call_from_loop(lambda: session.service.pool(job))

    async def abort(self, request_id: str | Iterable[str]) -> None:
        """End requests with the finish reason "abort". Unknown and finished ids are ignored."""
        request_ids = [request_id] if isinstance(request_id, str) else list(request_id)

        async def abort_all() -> None:
            for each in request_ids:
                self._session.service.abort(each)

        await asyncio.wrap_future(self._session.loop.run(abort_all))

    async def set_priority(self, request_id: str, priority: int) -> None:
        """Change a live request's priority. Unknown and finished ids are ignored."""
        await asyncio.wrap_future(self._session.set_priority(request_id, priority))

    def shutdown(self) -> None:
        """Do the same as `close`, under vLLM's name."""
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await asyncio.to_thread(self.close)
