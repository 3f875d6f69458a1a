"""Keeps web pages from using the server, unless their origin is allowed.

A browser sends any site's POST to a loopback port, and only hides the answer. So CORS headers alone
protect nothing: the request itself must be refused. Programs that aren't browsers send no `Origin`.
"""

import ipaddress
import reprlib
from collections.abc import Iterable
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from camshaft.frontend.apis.errors import StatusError
from camshaft.frontend.http.responses import error_response


class OriginGuard(CORSMiddleware):
    def __init__(self, app: ASGIApp, allowed_origins: Iterable[str]) -> None:
        super().__init__(
            app,
            allow_methods=["*"],
            allow_headers=["*"],
            expose_headers=["X-Request-Id", "Retry-After"],
        )
        self._allowed = set(allowed_origins)

    def is_allowed_origin(self, origin: str) -> bool:
        return "*" in self._allowed or origin.lower() in self._allowed or _is_loopback(origin)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        for origin in Headers(scope=scope).getlist("origin"):
            if not self.is_allowed_origin(origin):
                problem = (
                    f"Requests from the origin {reprlib.repr(origin)} are not allowed. To allow "
                    "them, start the server with --allowed-origins."
                )
                refusal = error_response(StatusError(problem, status=403), scope)
                return await refusal(scope, receive, send)
        return await super().__call__(scope, receive, send)


def _is_loopback(origin: str) -> bool:
    """By its spelling alone. Any site can make its own name resolve to 127.0.0.1."""
    try:
        host = urlsplit(origin).hostname or ""
        return f".{host}".endswith(".localhost") or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False
