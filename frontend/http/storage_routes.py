"""The routes under `/v1/files` and `/v1/batches`."""

import os
from collections.abc import Awaitable, Callable, Iterator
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
from camshaft.frontend.batches.stored.storage import Storage
from camshaft.frontend.http.responses import json_response

_BYTES_IN_READ = 1 << 18
_BYTES_IN_WRITE = 1 << 20
_MAX_OTHER_BYTES = 1 << 16  # in an upload, besides the file: the parts' headers and other fields
# OpenAI's limits
_MOST_FILES_IN_PAGE = 10_000
_MOST_BATCHES_IN_PAGE = 100


class StorageRoutes:
    def __init__(self, storage: Storage, read_body: Callable[[Request], Awaitable[bytes]]) -> None:
        self._files = storage.files
        self._batches = storage.batches
        self._read_body = read_body

    def routes(self) -> list[Route]:
        return [
            Route("/v1/files", self.upload_file, methods=["POST"]),
            Route("/v1/files", self.list_files),
            Route("/v1/files/{id}", self.file, methods=["GET", "DELETE"]),
            Route("/v1/files/{id}/content", self.file_content),
            Route("/v1/batches", self.create_batch, methods=["POST"]),
            Route("/v1/batches", self.list_batches),
            Route("/v1/batches/{id}", self.retrieve_batch),
            Route("/v1/batches/{id}/cancel", self.cancel_batch, methods=["POST"]),
        ]

    async def upload_file(self, request: Request) -> Response:
        return json_response(await _receive_upload(request, self._files))

    async def list_files(self, request: Request) -> Response:
        page = Page.read(request.query_params, _MOST_FILES_IN_PAGE, _MOST_FILES_IN_PAGE)
        purpose = request.query_params.get("purpose")
        return json_response(await self._files.list(_owner(request), page, purpose))

    async def file(self, request: Request) -> Response:
        act = self._files.delete if request.method == "DELETE" else self._files.retrieve
        return json_response(await act(_owner(request), request.path_params["id"]))

    async def file_content(self, request: Request) -> Response:
        file = await self._files.open(_owner(request), request.path_params["id"])
        size = os.fstat(file.fileno()).st_size
        headers = {"Content-Length": str(size), "X-Content-Type-Options": "nosniff"}
        return StreamingResponse(_pieces(file), 200, headers, "application/octet-stream")

    async def create_batch(self, request: Request) -> Response:
        body = decode_object(await self._read_body(request))
        return json_response(await self._batches.create(request.scope["caller"].allowance, body))

    async def list_batches(self, request: Request) -> Response:
        page = Page.read(request.query_params, 20, _MOST_BATCHES_IN_PAGE)
        return json_response(await self._batches.list(_owner(request), page))

    async def retrieve_batch(self, request: Request) -> Response:
        return json_response(
            await self._batches.retrieve(_owner(request), request.path_params["id"])
        )

    async def cancel_batch(self, request: Request) -> Response:
        return json_response(await self._batches.cancel(_owner(request), request.path_params["id"]))


def _owner(request: Request) -> str:
    return str(request.scope["caller"].allowance.owner)


def _pieces(file: BinaryIO) -> Iterator[bytes]:
    with file:
        while piece := file.read(_BYTES_IN_READ):
            yield piece


async def _receive_upload(request: Request, files: StoredFiles) -> Json:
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
        return await upload.keep(request.scope["caller"].allowance.owner, form.filename, fields)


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
