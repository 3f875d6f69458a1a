"""The jobs and results of `embed` and `score`, for both `LLM` and `AsyncLLM`."""

import uuid
from array import array
from dataclasses import replace
from typing import Any

from camshaft.frontend.lora_request import check_lora_request
from camshaft.frontend.outputs import (
    EmbeddingOutput,
    EmbeddingRequestOutput,
    ScoringOutput,
    ScoringRequestOutput,
)
from camshaft.frontend.pooling_params import PoolingParams
from camshaft.frontend.requests import checks
from camshaft.frontend.service.interface import Pooled, PoolingJob


def make_pooling_job(
    inputs: list[Any],
    queries: list[str] | None,
    params: Any,
    truncate_prompt_tokens: Any,
    priority: Any,
    queue_timeout: Any,
    lora_request: Any,
) -> PoolingJob:
    if params is None:
        params = PoolingParams()
    elif not isinstance(params, PoolingParams):
        checks.refuse("pooling_params", params, "a PoolingParams")
    if truncate_prompt_tokens is not None:
        params = replace(params, truncate_prompt_tokens=truncate_prompt_tokens)
    priority = checks.priority(priority)
    queue_timeout = checks.queue_timeout(queue_timeout)
    return PoolingJob(
        uuid.uuid4().hex,
        inputs,
        params.clone(),
        queries,
        priority,
        queue_timeout,
        lora_request=check_lora_request(lora_request),
    )


def as_embeddings(job: PoolingJob, results: list[Pooled]) -> list[EmbeddingRequestOutput]:
    return [
        EmbeddingRequestOutput(
            f"{job.id}-{index}",
            EmbeddingOutput(array("f", each.vector).tolist()),
            each.token_ids,
            each.cached_tokens,
        )
        for index, each in enumerate(results)
    ]


def as_scores(job: PoolingJob, results: list[Pooled]) -> list[ScoringRequestOutput]:
    return [
        ScoringRequestOutput(
            f"{job.id}-{index}", ScoringOutput(each.score), each.token_ids, each.cached_tokens
        )
        for index, each in enumerate(results)
    ]
