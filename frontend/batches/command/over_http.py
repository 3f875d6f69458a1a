"""Has lines answered by a daemon on another machine."""

import asyncio
import http.client
import socket
import time
from contextlib import closing
from urllib.parse import urlsplit

import msgspec

from camshaft.errors import ConfigError, DaemonError, InvalidRequestError, OverloadedError
from camshaft.frontend.apis.dialects import check_batch_route
from camshaft.frontend.apis.openai.reply import describe_error
from camshaft.frontend.service.threads import in_background

_CONNECT_SECONDS = 10.0
_PATIENCE_SECONDS = 60.0  # for a daemon that has gone, and may be restarting
_KEEP_ALIVE = {socket.TCP_KEEPIDLE: 30, socket.TCP_KEEPINTVL: 10, socket.TCP_KEEPCNT: 3}


class _Model(msgspec.Struct):
    max_num_seqs: int = 64


class _Models(msgspec.Struct):
    data: tuple[_Model, ...]


class _Cause(msgspec.Struct):
    message: str
    type: str
    param: str | None


class _Reply(msgspec.Struct):
    error: _Cause | None = None


class HttpDaemon:
    def __init__(self, url: str, api_key: str | None, priority: int) -> None:
        try:
            self._parts = urlsplit(url)
            self._port = self._parts.port
        except ValueError as error:
            raise ConfigError(f"--url is not valid: {error}.") from None
        if self._parts.scheme not in ("http", "https") or not self._parts.hostname:
            raise ConfigError(f"--url can't be {url!r}. Give one such as http://host:8000.")
        self._url, self._priority = url, priority
        self._prefix = self._parts.path.rstrip("/").removesuffix("/v1")
        self._headers = {"Content-Type": "application/json"}
        if api_key:
            self._headers["Authorization"] = f"Bearer {api_key.strip()}"

    def count_slots(self) -> int:
        """It also shows at once whether the daemon is there, and takes the key."""
        try:
            models = msgspec.json.decode(self._send("GET", "/v1/models", None)[1], type=_Models)
        except (OSError, ValueError, http.client.HTTPException, msgspec.DecodeError) as error:
            raise ConfigError(f"No daemon answers at {self._url}: {error}.") from None
        return max((model.max_num_seqs for model in models.data), default=1)

    async def answer(self, route: str, data: bytes) -> tuple[int, bytes]:
        try:
            check_batch_route(route)
        except InvalidRequestError as error:
            status, refusal = describe_error(error)
            return status, msgspec.json.encode(refusal)
        body = msgspec.json.decode(data) | {"stream": False, "store": False}
        if body.get("priority") is None and body.get("service_tier") in (None, "auto"):
            body["priority"] = self._priority
        status, reply = await self._post(route, msgspec.json.encode(body))
        if status in (429, 503) and "queue_timeout" not in body:
            raise OverloadedError
        return status, reply

    async def _post(self, route: str, body: bytes) -> tuple[int, bytes]:
        first_failure = None
        while True:
            try:
                status, reply = await in_background(self._send, "POST", route, body)
                # Anything else is a proxy's page, and no answer to the line.
                if (status == 200) != bool(msgspec.json.decode(reply, type=_Reply).error):
                    return status, reply
                problem = f"status {status}"
            except (OSError, http.client.HTTPException, msgspec.DecodeError) as error:
                problem = str(error)
            first_failure = first_failure or time.monotonic()
            if time.monotonic() - first_failure > _PATIENCE_SECONDS:
                raise DaemonError(f"The daemon at {self._url} has stopped answering: {problem}.")
            await asyncio.sleep(1)

    def _send(self, method: str, route: str, body: bytes | None) -> tuple[int, bytes]:
        is_secure = self._parts.scheme == "https"
        kind = http.client.HTTPSConnection if is_secure else http.client.HTTPConnection
        with closing(
            kind(self._parts.hostname or "", self._port, timeout=_CONNECT_SECONDS)
        ) as link:
            link.connect()
            # A bulk line may wait for hours, so only the kernel's probes can tell a dead peer.
            link.sock.settimeout(None if body else _CONNECT_SECONDS)
            link.sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            for option, value in _KEEP_ALIVE.items():
                link.sock.setsockopt(socket.IPPROTO_TCP, option, value)
            link.request(method, self._prefix + route, body, self._headers)
            response = link.getresponse()
            if response.status in (401, 403):
                raise DaemonError(f"{self._url} refuses the API key. Give one with --api-key.")
            return response.status, response.read()
