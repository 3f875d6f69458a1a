"""The middleware that every request passes: checks its origin and key, and reads its headers."""

import hmac
import ipaddress
import re
import reprlib
import uuid
from collections.abc import Container, Iterable, Mapping
from urllib.parse import unquote, urlsplit

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from camshaft.errors import InvalidRequestError
from camshaft.frontend.apis.api import Caller, check_request_id
from camshaft.frontend.apis.errors import StatusError
from camshaft.frontend.apis.keys import Allowance
from camshaft.frontend.http.connection import HEAD_TOO_LARGE
from camshaft.frontend.http.page import is_for_page
from camshaft.frontend.http.responses import error_response
from camshaft.frontend.http.server import MONITORING_PATHS
from camshaft.frontend.requests import checks


class OriginGuard(CORSMiddleware):
    """Keeps web pages from using the server, unless their origin is allowed.

    A browser sends any site's POST to a loopback port, and only hides the answer. So CORS headers
    alone protect nothing: the request itself must be refused. Other clients send no `Origin`.
    """

    def __init__(self, app: ASGIApp, allowed_origins: Iterable[str], needs_keys: bool) -> None:
        super().__init__(
            app,
            allow_methods=["*"],
            allow_headers=["*"],
            expose_headers=["X-Request-Id", "Retry-After"],
        )
        self._allowed = set(allowed_origins)
        self._needs_keys = needs_keys

    def is_allowed_origin(self, origin: str) -> bool:
        return "*" in self._allowed or origin.lower() in self._allowed or _is_loopback(origin)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        for origin in headers.getlist("origin"):
            if not (self.is_allowed_origin(origin) or self._is_own(origin, headers.get("host"))):
                problem = (
                    f"Requests from the origin {reprlib.repr(origin)} are not allowed. To allow "
                    "them, start the server with --allowed-origins."
                )
                refusal = error_response(StatusError(problem, status=403), scope)
                return await refusal(scope, receive, send)
        return await super().__call__(scope, receive, send)

    def _is_own(self, origin: str, host: str | None) -> bool:
        """Whether it is this server's own page.

        Any site can make its name resolve to this server, so a name counts only if a key is needed.
        """
        if not host or origin not in (f"http://{host}", f"https://{host}"):
            return False
        try:
            return self._needs_keys or bool(ipaddress.ip_address(urlsplit(origin).hostname or ""))
        except ValueError:
            return False


def _is_loopback(origin: str) -> bool:
    """Judge by the spelling alone, since any site can make its name resolve to 127.0.0.1."""
    try:
        host = urlsplit(origin).hostname or ""
        return f".{host}".endswith(".localhost") or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


class Gate:
    """Checks the API key, and puts a `Caller` in the request's scope.

    It is plain ASGI, because Starlette's own middleware class hides disconnects.
    """

    def __init__(
        self, app: ASGIApp, api_keys: Mapping[str, Allowance], tiers: Container[str]
    ) -> None:
        self._app = app
        self._keys = api_keys  # not a copy: the daemon updates them when it rereads its key file
        self._tiers = tiers

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        tier = self._take_tier(scope)
        try:
            if scope.get("state", {}).get("is_head_too_large"):
                raise InvalidRequestError(HEAD_TOO_LARGE)
            allowance = Allowance()
            if self._keys and scope["path"] not in MONITORING_PATHS and not is_for_page(scope):
                allowance = self._check_key(headers)
            given_id = headers.get("x-request-id")
            request_id = check_request_id("X-Request-Id", given_id or uuid.uuid4().hex)
            caller = Caller(request_id, _read_priority(headers), allowance, tier, bool(given_id))
        except InvalidRequestError as error:
            return await error_response(error, scope)(scope, receive, send)
        caller.batch_line = unquote(headers.get("x-batch-line", ""))
        caller.admit = scope.get("state", {}).get("admit")
        scope["caller"] = caller

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                id_header = b"x-request-id", caller.request_id.encode()  # the body may have set it
                message["headers"] = [*message["headers"], id_header]
            await send(message)

        return await self._app(scope, receive, send_with_id)

    def _take_tier(self, scope: Scope) -> str | None:
        """Turn /flex/v1/... into /v1/..., for clients that can set nothing but their base URL."""
        tier, slash, rest = scope["path"][1:].partition("/")
        if not slash or tier == "v1" or tier not in self._tiers:
            return None
        scope["path"] = slash + rest
        return str(tier)

    def _check_key(self, headers: Headers) -> Allowance:
        scheme, _, token = headers.get("authorization", "").partition(" ")
        for given in (token if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")):
            raw = given.encode("latin-1").strip()
            if matches := [key for key in self._keys if hmac.compare_digest(raw, key.encode())]:
                return self._keys[matches[0]]
        problem = (
            "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`, or as "
            "`X-Api-Key: KEY`."
        )
        raise StatusError(problem, status=401)


def _read_priority(headers: Headers) -> int | None:
    given = headers.get("x-vllm-priority")
    if given is None:
        return None
    value = int(given) if re.fullmatch(r"[-+]?[0-9]{1,20}", given) else given
    return checks.priority(value, "X-Vllm-Priority")
