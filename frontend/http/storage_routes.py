"""The routes under `/v1/files` and `/v1/batches`."""

import os
from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from typing import BinaryIO

from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route

from camshaft.errors import InvalidRequestError
from camshaft.frontend.apis.bodies import Json, decode_object
from camshaft.frontend.batches.stored.files import StoredFiles
from camshaft.frontend.batches.stored.folder import Page
from camshaft.frontend.http.responses import json_route
from camshaft.frontend.storage import Storage

_BYTES_IN_READ = 1 << 18
_BYTES_IN_WRITE = 1 << 20
_MAX_OTHER_BYTES = 1 << 16  # in an upload, besides the file: the parts' headers and other fields
# OpenAI's limits
_MOST_FILES_IN_PAGE = 10_000
_MOST_BATCHES_IN_PAGE = 100


def storage_routes(
    storage: Storage, read_body: Callable[[Request], Awaitable[bytes]]
) -> list[Route]:
    files = storage.files
    batches = storage.batches

    async def list_files(request: Request) -> Json:
        page = Page.read(request.query_params, _MOST_FILES_IN_PAGE, _MOST_FILES_IN_PAGE)
        return await files.list(_owner(request), page, request.query_params.get("purpose"))

    async def file(request: Request) -> Json:
        return await _by_id(files.delete if request.method == "DELETE" else files.retrieve, request)

    async def file_content(request: Request) -> Response:
        content = await files.open(_owner(request), request.path_params["id"])
        size = os.fstat(content.fileno()).st_size
        headers = {"Content-Length": str(size), "X-Content-Type-Options": "nosniff"}
        return StreamingResponse(_pieces(content), 200, headers, "application/octet-stream")

    async def create_batch(request: Request) -> Json:
        body = decode_object(await read_body(request))
        return await batches.create(request.scope["caller"].allowance, body)

    async def list_batches(request: Request) -> Json:
        page = Page.read(request.query_params, 20, _MOST_BATCHES_IN_PAGE)
        return await batches.list(_owner(request), page)

    async def batch_results(request: Request) -> Response:
        await _by_id(batches.retrieve, request)  # while a 404 can still be sent
        records = batches.export(_owner(request), request.path_params["id"])
        headers = {"X-Content-Type-Options": "nosniff"}
        return StreamingResponse(records, 200, headers, "application/x-ndjson")

    return [
        json_route("POST", "/v1/files", partial(_receive_upload, files)),
        json_route("GET", "/v1/files", list_files),
        json_route("GET DELETE", "/v1/files/{id}", file),
        Route("/v1/files/{id}/content", file_content),
        json_route("POST", "/v1/batches", create_batch),
        json_route("GET", "/v1/batches", list_batches),
        json_route("GET", "/v1/batches/{id}", partial(_by_id, batches.retrieve)),
        Route("/v1/batches/{id}/results", batch_results),
        json_route("POST", "/v1/batches/{id}/cancel", partial(_by_id, batches.cancel)),
    ]


async def _by_id(act: Callable[[str, str], Awaitable[Json]], request: Request) -> Json:
    return await act(_owner(request), request.path_params["id"])


def _owner(request: Request) -> str:
    return str(request.scope["caller"].allowance.owner)


def _pieces(file: BinaryIO) -> Iterator[bytes]:
    with file:
        while piece := file.read(_BYTES_IN_READ):
            yield piece


async def _receive_upload(files: StoredFiles, request: Request) -> Json:
    """Parse the form as it arrives, so that its file goes straight to its place on the disk."""
    kind, options = parse_options_header(request.headers.get("content-type"))
    if kind != b"multipart/form-data" or not options.get(b"boundary"):
        raise InvalidRequestError("Send multipart/form-data, with the fields file and purpose.")
    form = _Form()
    received = 0
    least_bytes = int(request.headers.get("content-length", 0)) - _MAX_OTHER_BYTES
    async with files.upload(least_bytes) as upload:
        try:
            parser = form.make_parser(options[b"boundary"])
            async for piece in request.stream():
                parser.write(piece)
                received += len(piece)
                if received - form.file_bytes > _MAX_OTHER_BYTES:
                    raise InvalidRequestError(
                        f"Besides the field named file, a form may have {_MAX_OTHER_BYTES} bytes."
                    )
                if len(form.unwritten) >= _BYTES_IN_WRITE:
                    await upload.write(form.take_unwritten())
        except FormParserError as error:
            raise InvalidRequestError(f"The form is not valid: {error}") from None
        if not form.is_complete:
            raise InvalidRequestError("The form ends before its last boundary.")
        if form.filename is None:
            raise InvalidRequestError("The form has no field named file.", "file")
        await upload.write(form.take_unwritten())
        fields = {name: value.decode(errors="replace") for name, value in form.fields.items()}
        return await upload.keep(_owner(request), form.filename, fields)


class _Form:
    """What the parser has found so far."""

    def __init__(self) -> None:
        self.fields: dict[str, bytearray] = {}
        self.filename: str | None = None
        self.unwritten = bytearray()
        self.file_bytes = 0
        self.is_complete = False
        self._header_name = bytearray()
        self._header_value = bytearray()
        self._disposition = b""
        self._part = bytearray()  # where the present part's data goes

    def make_parser(self, boundary: bytes) -> MultipartParser:
        return MultipartParser(
            boundary,
            {
                "on_header_field": lambda data, a, b: self._header_name.extend(data[a:b]),
                "on_header_value": lambda data, a, b: self._header_value.extend(data[a:b]),
                "on_header_end": self._end_header,
                "on_headers_finished": self._begin_data,
                "on_part_data": self._add_data,
                "on_end": self._end,
            },
        )

    def take_unwritten(self) -> bytes:
        data = bytes(self.unwritten)
        self.unwritten.clear()
        return data

    def _end_header(self) -> None:
        if self._header_name.lower() == b"content-disposition":
            self._disposition = bytes(self._header_value)
        self._header_name.clear()
        self._header_value.clear()

    def _begin_data(self) -> None:
        _, options = parse_options_header(self._disposition)
        self._disposition = b""
        if (name := options.get(b"name", b"").decode(errors="replace")) != "file":
            self._part = self.fields[name] = bytearray()
            return
        if self.filename is not None:
            raise InvalidRequestError("The form has two files. Upload one at a time.", "file")
        self.filename = options.get(b"filename", b"upload").decode(errors="replace")
        self._part = self.unwritten

    def _add_data(self, data: bytes, start: int, end: int) -> None:
        self._part += data[start:end]
        if self._part is self.unwritten:
            self.file_bytes += end - start

    def _end(self) -> None:
        self.is_complete = True
