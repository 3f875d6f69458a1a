"""Gets the bytes that an image's URL stands for. Only `data:` URLs work unless the operator says.

A server that fetched any URL would let its users reach whatever it can reach.
"""

import asyncio
import binascii
import os
import reprlib
import stat
from collections.abc import Collection
from pathlib import Path
from typing import NoReturn
from urllib.parse import unquote, unquote_to_bytes, urlsplit

from camshaft.errors import InvalidRequestError
from camshaft.frontend.service.slow_work import give_way

MAX_IMAGE_BYTES = 40 << 20
FETCH_SECONDS = 10.0  # for all of one download
MAX_REDIRECTS = 5
_BASE64_AT_ONCE = 1 << 18  # characters. Decoding holds the GIL


def is_remote(source: object) -> bool:
    return isinstance(source, str) and source[:8].lower().startswith(("http://", "https://"))


def read_local(url: str, allowed_folder: str | None) -> bytes:
    """Read a `data:` or a `file:` URL."""
    if url[:5].lower() == "data:":
        return _decode_data(url)
    if url[:5].lower() == "file:":
        return _read_file(url, allowed_folder)
    return _refuse(f"{reprlib.repr(url)} is not a URL. Send data:image/png;base64,... or the like.")


def check_size(size: int) -> None:
    if size > MAX_IMAGE_BYTES:
        _refuse(f"It is over the limit of {MAX_IMAGE_BYTES >> 20} MiB for an image's file.")


async def fetch(url: str, allowed_hosts: Collection[str]) -> bytes:
    """Download from an allowed host. So must be the host of every redirect."""
    import httpx2

    allowed = {host.lower() for host in allowed_hosts}

    async def check_host(request: httpx2.Request) -> None:
        if not allowed & {request.url.host, request.url.netloc.decode()}:
            _refuse(
                f"The host {reprlib.repr(request.url.host)} is not in --allowed-media-domains, so "
                "nothing is fetched from it. Send the image inline, as a data: URL."
            )

    try:
        request = httpx2.Request("GET", url, headers={"Accept-Encoding": "identity"})
        await check_host(request)
        # Making a client reads all certificates, which takes too long for the event loop.
        client = await asyncio.to_thread(httpx2.AsyncClient, timeout=None)
        async with client, asyncio.timeout(FETCH_SECONDS):
            # Not httpx's own redirects, which read each one's body whatever its size.
            for _ in range(MAX_REDIRECTS + 1):
                response = await client.send(request, stream=True)
                if not response.next_request:
                    break
                await response.aclose()
                await check_host(request := response.next_request)
            else:
                _refuse(f"Its URL leads through more than {MAX_REDIRECTS} redirects.")
            if not response.is_success:
                _refuse(f"Its server answered with the status {response.status_code}.")
            data = bytearray()
            async for piece in response.aiter_raw():
                data += piece
                check_size(len(data))
            return bytes(data)
    except TimeoutError:
        _refuse(f"It wasn't downloaded within {FETCH_SECONDS:g} s.")
    except (httpx2.HTTPError, httpx2.InvalidURL, UnicodeError) as error:
        _refuse(f"It can't be downloaded: {error or type(error).__name__}.")


def _decode_data(url: str) -> bytes:
    start = url.find(",", 0, 256) + 1
    check_size((len(url) - start) * 73 // 100)  # line breaks may add 2.6% to base64
    if not url[:start].lower().endswith(";base64,"):
        return unquote_to_bytes(url[start:])
    pieces = []
    rest = ""
    try:
        for first in range(start, len(url), _BASE64_AT_ONCE):
            give_way()
            text = rest + "".join(url[first : first + _BASE64_AT_ONCE].split())
            whole = len(text) - len(text) % 4
            pieces.append(binascii.a2b_base64(text[:whole], strict_mode=True))
            rest = text[whole:]
        pieces.append(binascii.a2b_base64(rest + "=" * (-len(rest) % 4), strict_mode=True))
    except ValueError as error:
        _refuse(f"Its data is not valid base64: {error}.")
    return b"".join(pieces)


def _read_file(url: str, allowed_folder: str | None) -> bytes:
    if not allowed_folder:
        _refuse("Files are read only under --allowed-local-media-path, which isn't set.")
    try:
        parts = urlsplit(url)
        path = Path(unquote(parts.path)).resolve()  # through links, and `..`
        is_inside = path.is_relative_to(Path(allowed_folder).expanduser().resolve())
        if parts.netloc not in ("", "localhost") or not is_inside:
            _refuse(f"{reprlib.repr(url)} is not under --allowed-local-media-path.")
        # A named pipe must not block, and a link that has appeared since must not be followed.
        with os.fdopen(os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW), "rb") as file:
            if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
                _refuse(f"{reprlib.repr(url)} is not a regular file.")
            return file.read(MAX_IMAGE_BYTES + 1)
    except InvalidRequestError:
        raise
    except (OSError, ValueError, RuntimeError) as error:
        _refuse(f"{reprlib.repr(url)} can't be read: {getattr(error, 'strerror', error)}.")


def _refuse(problem: str) -> NoReturn:
    raise InvalidRequestError(problem, "messages") from None
