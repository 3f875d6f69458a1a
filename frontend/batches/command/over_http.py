"""Sends a batch file's lines to a daemon on another machine."""

import asyncio
import socket
import ssl
import time
from urllib.parse import quote

import httpx2
import msgspec

from camshaft.errors import ConfigError, DaemonError, InvalidRequestError, OverloadedError
from camshaft.frontend.apis.dialects import check_batch_route
from camshaft.frontend.apis.openai.reply import describe_error

_CONNECT_SECONDS = 10.0
_RETRY_SECONDS = 60.0  # how long to wait for a daemon that may be restarting
# A bulk line may wait for hours, so reads have no timeout, and TCP keep-alive detects a dead peer.
_LINE_TIMEOUT = httpx2.Timeout(None, connect=_CONNECT_SECONDS)
_TCP_KEEP_ALIVE = [
    (socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1),
    (socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 30),
    (socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 10),
    (socket.IPPROTO_TCP, socket.TCP_KEEPCNT, 3),
]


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
    """A daemon's HTTP API. Connections are direct, whatever proxy the environment names."""

    def __init__(self, url: str, api_key: str | None, priority: int) -> None:
        self._url = url
        self._api_root = api_root(url)
        self._priority = priority
        self._tls = ssl.create_default_context()
        # Each line in flight has a client to itself. A shared client scans all its connections
        # for every request, which doubles the cost of a line when hundreds are open.
        # Idle connections stay open until the command exits.
        self._idle_clients: list[httpx2.AsyncClient] = []
        self._headers = {"Content-Type": "application/json"}
        if api_key:
            self._headers["Authorization"] = f"Bearer {api_key.strip()}"

    def count_slots(self) -> int:
        """Returns the daemon's `max_num_seqs`. A wrong URL or key fails here, before any line."""
        try:
            response = httpx2.get(
                f"{self._api_root}/v1/models",
                headers=self._headers,
                timeout=_CONNECT_SECONDS,
                verify=self._tls,
                trust_env=False,
            )
            self._check_key_accepted(response)
            models = msgspec.json.decode(response.content, type=_Models)
        except (httpx2.HTTPError, ValueError, msgspec.DecodeError) as error:
            raise ConfigError(f"No daemon answers at {self._url}: {error}.") from None
        return max((model.max_num_seqs for model in models.data), default=1)

    async def answer(self, route: str, data: bytes, name: str = "") -> tuple[int, bytes]:
        try:
            check_batch_route(route)
        except InvalidRequestError as error:
            status, refusal = describe_error(error)
            return status, msgspec.json.encode(refusal)
        body = msgspec.json.decode(data) | {"stream": False, "store": False}
        if body.get("priority") is None and body.get("service_tier") in (None, "auto"):
            body["priority"] = self._priority
        status, reply = await self._post(route, msgspec.json.encode(body), name)
        if status in (429, 503) and "queue_timeout" not in body:
            raise OverloadedError
        return status, reply

    async def _post(self, route: str, body: bytes, name: str) -> tuple[int, bytes]:
        """Retries until the daemon itself answers, or `_RETRY_SECONDS` have passed."""
        first_failure = None
        while True:
            try:
                response = await self._post_once(route, body, name)
                self._check_key_accepted(response)
                reply = msgspec.json.decode(response.content, type=_Reply)
                # The daemon sends either status 200 or an error. Anything else is a proxy's page.
                if (response.status_code == 200) != bool(reply.error):
                    return response.status_code, response.content
                problem = f"status {response.status_code}"
            except (httpx2.HTTPError, OSError, msgspec.DecodeError) as error:
                problem = str(error) or type(error).__name__
            first_failure = first_failure or time.monotonic()
            if time.monotonic() - first_failure > _RETRY_SECONDS:
                raise DaemonError(f"The daemon at {self._url} has stopped answering: {problem}.")
            await asyncio.sleep(1)

    async def _post_once(self, route: str, body: bytes, name: str) -> httpx2.Response:
        headers = self._headers | {"X-Batch-Line": quote(name)}
        client = self._idle_clients.pop() if self._idle_clients else self._new_client()
        try:
            return await client.post(self._api_root + route, content=body, headers=headers)
        finally:
            self._idle_clients.append(client)

    def _new_client(self) -> httpx2.AsyncClient:
        transport = httpx2.AsyncHTTPTransport(verify=self._tls, socket_options=_TCP_KEEP_ALIVE)
        return httpx2.AsyncClient(transport=transport, timeout=_LINE_TIMEOUT, trust_env=False)

    def _check_key_accepted(self, response: httpx2.Response) -> None:
        if response.status_code in (401, 403):
            raise DaemonError(f"{self._url} refuses the API key. Give one with --api-key.")


def api_root(url: str) -> str:
    """Returns the URL up to `/v1`, without any user name, query or fragment."""
    try:
        parts = httpx2.URL(url)
    except httpx2.InvalidURL as error:
        raise ConfigError(f"--url is not valid: {error}.") from None
    is_port = parts.port is None or 0 <= parts.port < 2**16
    if parts.scheme not in ("http", "https") or not parts.host or not is_port:
        raise ConfigError(f"--url can't be {url!r}. Give one such as http://host:8000.")
    root = parts.copy_with(userinfo=b"", query=None, fragment=None)
    return str(root).rstrip("/").removesuffix("/v1")
