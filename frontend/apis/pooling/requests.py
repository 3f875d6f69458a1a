"""The options and reply fields that all pooling routes share."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

from camshaft.errors import InvalidRequestError
from camshaft.frontend.apis.bodies import Json
from camshaft.frontend.apis.neutral import fields
from camshaft.frontend.pooling_params import PoolingParams
from camshaft.frontend.requests import checks
from camshaft.frontend.service.interface import EngineInfo, Pooled, PoolingJob
from camshaft.frontend.text.frames import Frame

MAX_INPUTS = 16384
MAX_TOKENS = 1 << 23  # a long query is repeated for each document, so a small body can mean many
_UNSUPPORTED: fields.Unsupported = {
    **dict.fromkeys(["messages", "chat_template", "task"], ()),
    "chat_template_kwargs": ({},),
    "instruction": ("",),
}
# Voyage's, NVIDIA's and TEI's names for fields of `PoolingParams`
_ALIASES = {
    "input_type": "prompt_name",
    "output_dimension": "dimensions",
    "truncation": "truncate",
    "truncation_direction": "truncation_side",
}
# NVIDIA's and Cohere's values for `truncate`
_TRUNCATE_WORDS: dict[str, Json] = {
    "NONE": {"truncate": False},
    "START": {"truncate": True, "truncation_side": "left"},
    "END": {"truncate": True, "truncation_side": "right"},
}


class PoolingContext(NamedTuple):
    """What a pooling route needs from the server to read a body."""

    info: EngineInfo
    frame: Frame
    model: str
    request_id: str


class PoolingRequest(NamedTuple):
    """The job to run, and the function that turns its results into the reply's body."""

    job: PoolingJob
    write: Callable[[list[Pooled]], Json | list[Json]]


def make_job(body: Json, id: str, inputs: list[Any], queries: list[str] | None) -> PoolingJob:
    """Build a job with the body's pooling options. The caller sets its priority and tenant."""
    body = fields.normalize(body, _UNSUPPORTED)
    options = {name: body[name] for name in PoolingParams.__dataclass_fields__ if name in body}
    for theirs, ours in _ALIASES.items():
        if theirs in body:
            options.setdefault(ours, body[theirs])
    if isinstance(word := options.get("truncate"), str):
        options |= _TRUNCATE_WORDS.get(word, {})
    if (side := options.get("truncation_side")) in ("Left", "Right"):
        options["truncation_side"] = side.lower()
    job = PoolingJob(id, inputs, PoolingParams(**options), queries, max_total_tokens=MAX_TOKENS)
    job.queue_timeout = checks.queue_timeout(body.get("queue_timeout"))
    job.cache_salt = fields.cache_salt(body)
    return job


def check_count(name: str, inputs: list[Any]) -> None:
    if not inputs:
        raise InvalidRequestError(f"{name} is an empty list. Give at least one.", name)
    checks.items(name, inputs, MAX_INPUTS)


def describe_usage(results: list[Pooled]) -> Json:
    tokens = sum(len(each.token_ids) for each in results)
    return {"prompt_tokens": tokens, "total_tokens": tokens}


def describe_list(id: str, model: str, data: list[Json], results: list[Pooled]) -> Json:
    head = {"id": id, "object": "list", "created": int(time.time()), "model": model}
    return head | {"data": data, "usage": describe_usage(results)}
