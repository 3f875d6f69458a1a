"""The routes under `/v1/responses`, which may stream a background response from any event on."""

import re
from collections.abc import AsyncIterator

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from camshaft.errors import CamshaftError, InvalidRequestError
from camshaft.frontend.apis.api import Api
from camshaft.frontend.apis.bodies import encode_event
from camshaft.frontend.apis.responses.reply import ResponseReply, describe_error
from camshaft.frontend.conversations.responses import StoredResponses
from camshaft.frontend.http.responses import HEARTBEAT_SECONDS, EventStream, json_response
from camshaft.frontend.requests import checks


class ResponseRoutes:
    def __init__(self, api: Api, responses: StoredResponses | None) -> None:
        """`responses` is None on a server that has no state folder."""
        self._api = api
        self._responses = responses
        self.routes = [
            Route("/v1/responses/{id}", self._retrieve_or_delete, methods=["GET", "DELETE"]),
            Route("/v1/responses/{id}/cancel", self._cancel, methods=["POST"]),
        ]

    async def create_in_background(self, owner: str, reply: ResponseReply) -> Response:
        queued = await self._background("background").create(owner, reply)
        if reply.is_streamed:
            return await self._stream(owner, reply.id, first=0)
        return json_response(queued)

    async def _retrieve_or_delete(self, request: Request) -> Response:
        id = request.path_params["id"]
        caller = request.scope["caller"]
        if request.method == "DELETE":
            return json_response(await self._api.delete_response(id, caller))
        if request.query_params.get("stream") != "true":
            return json_response(await self._api.retrieve_response(id, caller))
        last = request.query_params.get("starting_after", "-1")
        if not re.fullmatch("-1|[0-9]{1,10}", last):
            checks.refuse("starting_after", last, "an event's sequence_number")
        return await self._stream(caller.allowance.owner, id, int(last) + 1)

    async def _cancel(self, request: Request) -> Response:
        owner = request.scope["caller"].allowance.owner
        return json_response(await self._background().cancel(owner, request.path_params["id"]))

    async def _stream(self, owner: str, id: str, first: int) -> Response:
        events = await self._background("stream").stream(owner, id, first, HEARTBEAT_SECONDS)
        return EventStream(_with_errors(events))

    def _background(self, field: str | None = None) -> StoredResponses:
        if not self._responses:
            problem = "This server has no state folder, so it has no background responses."
            raise InvalidRequestError(problem, field)
        return self._responses


async def _with_errors(events: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    """Add heartbeats and an error that ends the stream. Only the response's events have numbers."""
    try:
        async for data in events:
            yield data or b": waiting\n\n"
    except CamshaftError as error:
        cause = describe_error(error)[1]["error"]
        yield encode_event(cause | {"type": "error", "error": cause})
