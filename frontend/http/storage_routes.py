"""`/v1/files` and `/v1/batches`."""

import os
from collections.abc import Awaitable, Callable, Iterator
from typing import BinaryIO

from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route

from camshaft.frontend.apis.bodies import decode_object
from camshaft.frontend.apis.storage import Page, Storage
from camshaft.frontend.http.responses import json_response
from camshaft.frontend.http.uploads import receive_upload

_BYTES_IN_READ = 1 << 18
_MOST_FILES_IN_PAGE, _MOST_BATCHES_IN_PAGE = 10_000, 100  # as OpenAI has them


class StorageRoutes:
    def __init__(self, storage: Storage, read_body: Callable[[Request], Awaitable[bytes]]) -> None:
        self._files, self._batches, self._read_body = storage.files, storage.batches, read_body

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
        return json_response(await receive_upload(request, self._files))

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
