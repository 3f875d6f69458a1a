"""The pooling APIs: OpenAI's embeddings, and the reranking and scoring of Cohere, TEI and vLLM."""

import time
from array import array
from base64 import b64encode
from collections.abc import Callable
from functools import partial
from typing import Any

from camshaft.errors import InvalidRequestError
from camshaft.frontend.apis.bodies import Json
from camshaft.frontend.apis.neutral import fields
from camshaft.frontend.apis.neutral.generation import Context
from camshaft.frontend.pooling_params import PoolingParams
from camshaft.frontend.requests import checks
from camshaft.frontend.requests.prompts import parse_inputs, parse_texts
from camshaft.frontend.service.interface import Pooled, PoolingJob
from camshaft.frontend.text.special_tokens import SpecialTokens

# The job to run, and the function that turns its results into the reply's body
PoolingRequest = tuple[PoolingJob, Callable[[list[Pooled]], Json | list[Json]]]

MAX_INPUTS = 16384
MAX_TOKENS = 1 << 23  # a long query is repeated for each document, so a small body can mean many
MAX_VALUES = 1 << 24  # floats in one reply
_UNSUPPORTED: fields.Unsupported = {
    **dict.fromkeys(["messages", "chat_template", "task"], ()),
    "chat_template_kwargs": ({},),
    "instruction": ("",),
}
_NOT_IN_EMBEDDINGS: fields.Unsupported = {
    "embed_dtype": ("float32",),
    "endianness": ("native", "little"),
    "output_dtype": ("float",),
    "late_chunking": (False,),
    "messages": (),
}
# Cohere's fields
_NOT_IN_RERANK: fields.Unsupported = {"max_chunks_per_doc": (), "rank_fields": (["text"], [])}
# The names that versions of vLLM use for /score's queries, each with those for its documents
_SCORE_FIELDS = {"queries": ("documents", "items"), "text_1": ("text_2",), "data_1": ("data_2",)}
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


def read_embeddings(body: Json, context: Context) -> PoolingRequest:
    body = fields.normalize(body, _NOT_IN_EMBEDDINGS)
    inputs = parse_inputs("input", fields.required(body, "input"))
    _check_count("input", inputs)
    job = _make_job(body, f"embd-{context.request_id}", inputs, None)
    job.add_special_tokens = fields.flag(body, "add_special_tokens", default=True)
    if job.add_special_tokens:
        _refuse_foreign_tokens(inputs, context.engine.pooling_rules.special_tokens)
    encoding = body.get("encoding_format", "float")
    checks.one_of("encoding_format", encoding, ("float", "base64"))
    full_size = context.engine.info.vector_size
    checks.items("input", inputs, MAX_VALUES // min(job.params.dimensions or full_size, full_size))

    def encode(result: Pooled) -> str | list[float]:
        vector = result.vector
        return b64encode(vector).decode() if encoding == "base64" else array("f", vector).tolist()

    return job, partial(_write_list, job.id, context.model, "embedding", encode)


def _refuse_foreign_tokens(inputs: list[str | list[int]], special: SpecialTokens) -> None:
    """Refuse token ids that lack this model's special tokens around them.

    By default LangChain sends ids from OpenAI's vocabulary, whose vectors would be nonsense.
    """
    for tokens in inputs:
        if isinstance(tokens, list) and not (special.closing and special.is_around(tokens)):
            raise InvalidRequestError(
                "input has token ids that may not be this model's. Send text: in LangChain, set "
                "check_embedding_ctx_length=False. If they are this model's, and complete, send "
                '"add_special_tokens": false.',
                "input",
            )


def read_rerank(body: Json, context: Context) -> PoolingRequest:
    body = fields.normalize(body, _NOT_IN_RERANK)
    id = f"rerank-{context.request_id}"
    if "texts" in body:
        return _read_tei_rerank(body, context, id)
    given = fields.required(body, "documents")
    listed = [given] if isinstance(given, str) else checks.items("documents", given)
    documents = parse_texts("documents", map(_text_of, listed))
    _check_count("documents", documents)
    job = _make_job(body, id, documents, [fields.text(body, "query")])
    top_n = fields.count(body, "top_n") or fields.count(body, "top_k")  # the second is Voyage's
    returns_documents = fields.flag(body, "return_documents", default=True)

    def write(results: list[Pooled]) -> Json:
        ranking = []
        for index in _best_first(results, top_n):
            document = {"document": {"text": documents[index]}} if returns_documents else {}
            ranking.append({"index": index, **document, "relevance_score": results[index].score})
        return {"id": id, "model": context.model, "usage": _usage(results), "results": ranking}

    return job, write


def _read_tei_rerank(body: Json, context: Context, id: str) -> PoolingRequest:
    """Read Text Embeddings Inference's form, which has other names and a bare list as its reply."""
    if "documents" in body:
        raise InvalidRequestError("Give documents or texts, and not both.", "texts")
    texts = parse_texts("texts", body["texts"])
    _check_count("texts", texts)
    if context.engine.info.task == "score":  # TEI takes the sigmoid, whatever the model's files say
        body = {"use_activation": not fields.flag(body, "raw_scores")} | body
    job = _make_job(body, id, texts, [fields.text(body, "query")])
    top_n = fields.count(body, "top_n")
    returns_text = fields.flag(body, "return_text")

    def write(results: list[Pooled]) -> list[Json]:
        return [
            {"index": n, **({"text": texts[n]} if returns_text else {}), "score": results[n].score}
            for n in _best_first(results, top_n)
        ]

    return job, write


def _best_first(results: list[Pooled], top_n: int) -> list[int]:
    """Return the indexes of the best `top_n` results, or of all if it is 0.

    They are sorted by logit, because the sigmoid can round different logits to one score.
    """
    return sorted(range(len(results)), key=lambda n: -results[n].logit)[: top_n or None]


def read_score(body: Json, context: Context) -> PoolingRequest:
    first = next((name for name in _SCORE_FIELDS if name in body), "queries")
    second = next((name for name in _SCORE_FIELDS[first] if name in body), _SCORE_FIELDS[first][0])
    queries = parse_texts(first, fields.required(body, first))
    documents = parse_texts(second, fields.required(body, second))
    _check_count(second, documents)
    job = _make_job(body, f"score-{context.request_id}", documents, queries)
    return job, partial(_write_list, job.id, context.model, "score", lambda result: result.score)


def _text_of(document: Any) -> Any:
    """Unwrap a document given as {"text": ...}, which Cohere's v1 API allows."""
    return document.get("text", document) if isinstance(document, dict) else document


def _make_job(body: Json, id: str, inputs: list[Any], queries: list[str] | None) -> PoolingJob:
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


def _check_count(name: str, inputs: list[Any]) -> None:
    if not inputs:
        raise InvalidRequestError(f"{name} is an empty list. Give at least one.", name)
    checks.items(name, inputs, MAX_INPUTS)


def _usage(results: list[Pooled]) -> Json:
    tokens = sum(len(each.token_ids) for each in results)
    return {"prompt_tokens": tokens, "total_tokens": tokens}


def _write_list(
    id: str, model: str, kind: str, value_of: Callable[[Pooled], object], results: list[Pooled]
) -> Json:
    """Write OpenAI's list object. `kind` names both its items' type and their value's field."""
    head = {"id": id, "object": "list", "created": int(time.time()), "model": model}
    data = [{"index": n, "object": kind, kind: value_of(each)} for n, each in enumerate(results)]
    return head | {"data": data, "usage": _usage(results)}
