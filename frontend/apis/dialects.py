"""The routes that run the model, and what differs between their dialects."""

from collections.abc import Callable
from typing import NamedTuple

from camshaft.frontend.apis.anthropic import reply as anthropic_reply
from camshaft.frontend.apis.anthropic import requests as anthropic
from camshaft.frontend.apis.bodies import Json
from camshaft.frontend.apis.neutral.generation import Context, Reply
from camshaft.frontend.apis.ollama import reply as ollama_reply
from camshaft.frontend.apis.ollama import requests as ollama
from camshaft.frontend.apis.openai import reply as openai_reply
from camshaft.frontend.apis.openai import requests as openai
from camshaft.frontend.apis.pooling import PoolingRequest, read_embeddings, read_rerank, read_score
from camshaft.frontend.apis.responses import items
from camshaft.frontend.apis.responses import reply as responses_reply
from camshaft.frontend.apis.responses import requests as responses
from camshaft.frontend.requests import checks
from camshaft.frontend.service.interface import ModelTask


class Dialect(NamedTuple):
    """One API's wording of requests, replies and errors."""

    read: Callable[[Json, Context], Reply]
    describe_error: Callable[[Exception], tuple[int, Json]] = openai_reply.describe_error
    # Rewrites the body's model, tier and user as OpenAI's fields, given the served names.
    with_common_names: Callable[[Json, list[str]], Json] = lambda body, served_names: body
    referenced_responses: Callable[[Json], set[str]] = lambda body: set()
    tokenizes_while_reading: Callable[[Json], bool] = lambda body: False


CHAT = Dialect(openai.read_chat)
MESSAGES = Dialect(
    anthropic.read_message_request, anthropic_reply.describe_error, anthropic.with_common_names
)
OPENAI_ROUTES = {
    "/v1/chat/completions": CHAT,
    "/v1/completions": Dialect(openai.read_completion),
    "/v1/responses": Dialect(
        responses.read_response,
        responses_reply.describe_error,
        referenced_responses=items.referenced_responses,
        tokenizes_while_reading=responses.may_truncate,
    ),
}
OLLAMA = Dialect(ollama.read_chat, ollama_reply.describe_error, ollama.with_common_names)
OLLAMA_ROUTES = {"/api/chat": OLLAMA, "/api/generate": OLLAMA._replace(read=ollama.read_generate)}
GENERATING_ROUTES = OPENAI_ROUTES | {"/v1/messages": MESSAGES} | OLLAMA_ROUTES

PoolingRoutes = dict[str, tuple[ModelTask, Callable[[Json, Context], PoolingRequest]]]
OLLAMA_POOLING_ROUTES: PoolingRoutes = {
    "/api/embed": ("embed", ollama.read_embed),
    "/api/embeddings": ("embed", ollama.read_one_embedding),
}
POOLING_ROUTES: PoolingRoutes = {
    "/v1/embeddings": ("embed", read_embeddings),
    **dict.fromkeys(["/v1/rerank", "/v2/rerank", "/rerank"], ("score", read_rerank)),
    **dict.fromkeys(["/v1/score", "/score"], ("score", read_score)),
    **OLLAMA_POOLING_ROUTES,
}
_BATCH_ROUTES = [*OPENAI_ROUTES, *(route for route in POOLING_ROUTES if route.startswith("/v"))]


def check_batch_route(route: str, field: str = "url") -> None:
    if route not in _BATCH_ROUTES:
        checks.refuse(field, route, " or ".join(_BATCH_ROUTES))


def dialect_of(path: str) -> Dialect:
    """Return the dialect of the route that a path is under."""
    owners = (each for route, each in GENERATING_ROUTES.items() if f"{route}/" in f"{path}/")
    return next(owners, OLLAMA if path.startswith("/api/") else CHAT)


def task_of(route: str) -> ModelTask | None:
    """Return what a route needs its model to do, if anything."""
    if route in POOLING_ROUTES:
        return POOLING_ROUTES[route][0]
    return "generate" if route in GENERATING_ROUTES else None


def describe_error(error: Exception, path: str) -> tuple[int, Json]:
    return dialect_of(path).describe_error(error)
