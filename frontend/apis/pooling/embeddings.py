"""Reads a request to /v1/embeddings, and writes its reply."""

from array import array
from base64 import b64encode

from camshaft.errors import InvalidRequestError
from camshaft.frontend.apis.bodies import Json
from camshaft.frontend.apis.neutral import fields
from camshaft.frontend.apis.pooling.requests import (
    PoolingContext,
    PoolingRequest,
    check_count,
    describe_list,
    make_job,
)
from camshaft.frontend.requests import checks
from camshaft.frontend.requests.prompts import parse_inputs
from camshaft.frontend.service.interface import Pooled
from camshaft.frontend.text.frames import Frame

MAX_VALUES = 1 << 24  # floats in one reply
_UNSUPPORTED: fields.Unsupported = {
    "embed_dtype": ("float32",),
    "endianness": ("native", "little"),
    "output_dtype": ("float",),
    "late_chunking": (False,),
    "messages": (),
}


def read_embeddings(body: Json, context: PoolingContext) -> PoolingRequest:
    body = fields.normalize(body, _UNSUPPORTED)
    id = f"embd-{context.request_id}"
    inputs = parse_inputs("input", fields.required(body, "input"))
    check_count("input", inputs)
    job = make_job(body, id, inputs, None)
    job.add_special_tokens = fields.flag(body, "add_special_tokens", default=True)
    if job.add_special_tokens:
        _refuse_foreign_tokens(inputs, context.frame)
    if (encoding := body.get("encoding_format", "float")) not in ("float", "base64"):
        checks.refuse("encoding_format", encoding, "float or base64")
    size = min(job.params.dimensions or context.info.vector_size, context.info.vector_size)
    checks.items("input", inputs, MAX_VALUES // size)

    def encode(vector: bytes) -> str | list[float]:
        return b64encode(vector).decode() if encoding == "base64" else array("f", vector).tolist()

    def write(results: list[Pooled]) -> Json:
        data = [
            {"index": index, "object": "embedding", "embedding": encode(each.vector)}
            for index, each in enumerate(results)
        ]
        return describe_list(id, context.model, data, results)

    return PoolingRequest(job, write)


def _refuse_foreign_tokens(inputs: list[str | list[int]], frame: Frame) -> None:
    """Refuse token ids that lack this model's special tokens around them.

    By default LangChain sends ids from OpenAI's vocabulary, whose vectors would be nonsense.
    """
    for tokens in inputs:
        if isinstance(tokens, list) and not (frame.closing and frame.is_around(tokens)):
            raise InvalidRequestError(
                "input has token ids that may not be this model's. Send text: in LangChain, set "
                "check_embedding_ctx_length=False. If they are this model's, and complete, send "
                '"add_special_tokens": false.',
                "input",
            )
