"""The page at `/`: its files, which are in `static/`, and the figures that it polls."""

from functools import cache
from pathlib import Path

import msgspec
from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route
from starlette.types import Scope

from camshaft.frontend.apis.api import Api
from camshaft.frontend.apis.bodies import Json
from camshaft.frontend.engine.engines import ServedModel
from camshaft.frontend.http.responses import json_route
from camshaft.frontend.service.status import Status
from camshaft.frontend.storage import Storage

_FOLDER = Path(__file__).with_name("static")
_MEDIA_TYPES = {
    "/static/page.css": "text/css",
    **{
        f"/static/{name}.js": "text/javascript"
        for name in ("page", "server", "dom", "chat", "load")
    },
}
_HEADERS = {
    # Should a model's text ever be taken for HTML, it still can't run, or send anything away.
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; "
    "connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; "
    "frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
    "Vary": "Accept",
}


def is_for_page(scope: Scope) -> bool:
    """Whether a request is for one of the page's files. They hold no data, and need no key."""
    if scope["path"] == "/":
        return "text/html" in Headers(scope=scope).get("accept", "")
    return scope["path"] in _MEDIA_TYPES


def page_routes(api: Api, storage: Storage | None) -> list[Route]:
    async def overview(request: Request) -> Json:
        """Describe the load as `/metrics` does for anybody, with only this key's own batches."""
        allowance = request.scope["caller"].allowance
        await api.engines.fill_in(status := Status("", ""))
        choices = [
            _describe_choice(name, model)
            for model in api.engines.models
            for name in model.named.names[:1]
        ]
        choices += [
            _describe_choice(name, each.model) for name, each in api.engines.list_adapters().items()
        ]
        figures = {
            "choices": choices,
            "tiers": {name: max(each, allowance.most_urgent) for name, each in api.tiers.items()},
            "models": status.models,
            "priorities": status.priorities,
            "batches": storage.batches.unfinished(allowance.owner) if storage else (),
        }
        return dict(msgspec.to_builtins(figures))

    return [
        *(Route(path, _send_file) for path in ("/", *_MEDIA_TYPES)),
        json_route("GET", "/overview", overview),
    ]


def _describe_choice(name: str, model: ServedModel) -> Json:
    """A model that hasn't been opened yet may take images."""
    takes_images = model.engine.info.takes_images if model.engine else True
    return {"name": name, "task": model.card and model.card.task, "takes_images": takes_images}


async def _send_file(request: Request) -> Response:
    if not is_for_page(request.scope):
        return PlainTextResponse("Camshaft is running")  # Ollama's clients ask
    if (path := request.scope["path"]) == "/":
        return Response(_read("index.html"), 200, _HEADERS, "text/html")
    return Response(_read(Path(path).name), 200, _HEADERS, _MEDIA_TYPES[path])


@cache
def _read(name: str) -> bytes:
    return (_FOLDER / name).read_bytes()
