"""The routes that score documents against queries: /rerank, which sorts them, and /score."""

from typing import Any

from camshaft.errors import InvalidRequestError
from camshaft.frontend.apis.bodies import Json
from camshaft.frontend.apis.neutral import fields
from camshaft.frontend.apis.pooling.requests import (
    PoolingContext,
    PoolingRequest,
    check_count,
    describe_list,
    describe_usage,
    make_job,
)
from camshaft.frontend.requests import checks
from camshaft.frontend.requests.prompts import parse_texts
from camshaft.frontend.service.interface import Pooled

# The names that versions of vLLM use for /score's queries, each with those for its documents
_SCORE_FIELDS = {"queries": ("documents", "items"), "text_1": ("text_2",), "data_1": ("data_2",)}
# Cohere's fields
_UNSUPPORTED: fields.Unsupported = {"max_chunks_per_doc": (), "rank_fields": (["text"], [])}


def read_rerank(body: Json, context: PoolingContext) -> PoolingRequest:
    body = fields.normalize(body, _UNSUPPORTED)
    id = f"rerank-{context.request_id}"
    if "texts" in body:
        return _read_tei_rerank(body, context, id)
    given = fields.required(body, "documents")
    listed = [given] if isinstance(given, str) else checks.items("documents", given)
    documents = parse_texts("documents", map(_text_of, listed))
    check_count("documents", documents)
    job = make_job(body, id, documents, [fields.text(body, "query")])
    top_n = fields.count(body, "top_n") or fields.count(body, "top_k")  # the second is Voyage's
    returns_documents = fields.flag(body, "return_documents", default=True)

    def write(results: list[Pooled]) -> Json:
        ranking = []
        for index in _best_first(results, top_n):
            document = {"document": {"text": documents[index]}} if returns_documents else {}
            ranking.append({"index": index, **document, "relevance_score": results[index].score})
        usage = describe_usage(results)
        return {"id": id, "model": context.model, "usage": usage, "results": ranking}

    return PoolingRequest(job, write)


def _read_tei_rerank(body: Json, context: PoolingContext, id: str) -> PoolingRequest:
    """Read Text Embeddings Inference's form, which has other names and a bare list as its reply."""
    if "documents" in body:
        raise InvalidRequestError("Give documents or texts, and not both.", "texts")
    texts = parse_texts("texts", body["texts"])
    check_count("texts", texts)
    if context.info.task == "score":  # TEI takes the sigmoid, whatever the model's files say
        body = {"use_activation": not fields.flag(body, "raw_scores")} | body
    job = make_job(body, id, texts, [fields.text(body, "query")])
    top_n = fields.count(body, "top_n")
    returns_text = fields.flag(body, "return_text")

    def write(results: list[Pooled]) -> list[Json]:
        return [
            {"index": n, **({"text": texts[n]} if returns_text else {}), "score": results[n].score}
            for n in _best_first(results, top_n)
        ]

    return PoolingRequest(job, write)


def _best_first(results: list[Pooled], top_n: int) -> list[int]:
    """Return the indexes of the best `top_n` results, or of all if it is 0.

    They are sorted by logit, because the sigmoid can round different logits to one score.
    """
    return sorted(range(len(results)), key=lambda n: -results[n].logit)[: top_n or None]


def read_score(body: Json, context: PoolingContext) -> PoolingRequest:
    id = f"score-{context.request_id}"
    first = next((name for name in _SCORE_FIELDS if name in body), "queries")
    second = next((name for name in _SCORE_FIELDS[first] if name in body), _SCORE_FIELDS[first][0])
    queries = parse_texts(first, fields.required(body, first))
    documents = parse_texts(second, fields.required(body, second))
    check_count(second, documents)

    def write(results: list[Pooled]) -> Json:
        data = [
            {"index": index, "object": "score", "score": each.score}
            for index, each in enumerate(results)
        ]
        return describe_list(id, context.model, data, results)

    return PoolingRequest(make_job(body, id, documents, queries), write)


def _text_of(document: Any) -> Any:
    """Unwrap a document given as {"text": ...}, which Cohere's v1 API allows."""
    return document.get("text", document) if isinstance(document, dict) else document
