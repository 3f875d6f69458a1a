"""What every request passes first: its API key is checked, and its headers are read."""

import hmac
import re
import uuid
from collections.abc import Sequence

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from camshaft.errors import InvalidRequestError
from camshaft.frontend import checks
from camshaft.frontend.http.responses import error_response
from camshaft.frontend.openai_api.api import Caller
from camshaft.frontend.openai_api.errors import StatusError

_OPEN_PATHS = "/health", "/metrics"


class Gate:
    """Plain ASGI, because Starlette's own middleware class hides disconnects."""

    def __init__(self, app: ASGIApp, api_keys: Sequence[str]) -> None:
        self._app = app
        self._keys = [key.encode() for key in api_keys]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        try:
            if self._keys and scope["path"] not in _OPEN_PATHS:
                self._check_key(headers.get("authorization", ""))
            request_id = _read_request_id(headers) or uuid.uuid4().hex
            scope["caller"] = Caller(request_id, _read_priority(headers))
        except InvalidRequestError as error:
            return await error_response(error)(scope, receive, send)
        id_header = b"x-request-id", request_id.encode()

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], id_header]
            await send(message)

        return await self._app(scope, receive, send_with_id)

    def _check_key(self, authorization: str) -> None:
        scheme, _, given = authorization.encode("latin-1").partition(b" ")
        matches = [hmac.compare_digest(given.strip(), key) for key in self._keys]
        if scheme.lower() != b"bearer" or not any(matches):
            problem = "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`."
            raise StatusError(problem, status=401)


def _read_request_id(headers: Headers) -> str | None:
    given = headers.get("x-request-id")
    if given and not re.fullmatch(r"[ -~]{1,256}", given):
        checks.refuse("X-Request-Id", given, "at most 256 printable ASCII characters")
    return given


def _read_priority(headers: Headers) -> int | None:
    given = headers.get("x-vllm-priority")
    if given is None:
        return None
    value = int(given) if re.fullmatch(r"[-+]?[0-9]{1,20}", given) else given
    return checks.integer("X-Vllm-Priority", value, *checks.INT32)
