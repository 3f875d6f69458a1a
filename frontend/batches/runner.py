"""Keeps the engine fed from the input, and writes the results in order."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future
from functools import partial
from queue import SimpleQueue

import msgspec

from camshaft.errors import InvalidRequestError, OverloadedError
from camshaft.frontend.apis.openai.errors import describe_error
from camshaft.frontend.batches.lines import Line, unpack_request
from camshaft.frontend.batches.results import Record, ResultFile, make_record
from camshaft.frontend.library.session import Session
from camshaft.frontend.service.blocking import take_interruptibly
from camshaft.frontend.service.job_lists import sequences_to_keep_open

# Takes a route and a JSON body. Returns a status and a JSON body.
Answer = Callable[[str, bytes], Awaitable[tuple[int, bytes]]]

_HELD_PER_LANE = 16  # results that may wait behind a slow line
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.1, 5.0


class _Usage(msgspec.Struct):
    completion_tokens: int = 0
    output_tokens: int = 0  # its name in a response


class _HasUsage(msgspec.Struct):
    usage: _Usage = msgspec.field(default_factory=_Usage)


def run_lines(
    lines: Iterator[Line],
    results: ResultFile,
    session: Session,
    answer: Answer,
    advance: Callable[[int], None],
) -> None:
    lanes = sequences_to_keep_open(session.service.info)
    unwritten: deque[Future[tuple[Record, int]]] = deque()
    running: set[Future[tuple[Record, int]]] = set()
    ended = SimpleQueue[Future[tuple[Record, int]]]()

    def wait_for_one() -> None:
        running.remove(future := take_interruptibly(ended))
        advance(future.result()[1])
        while unwritten and unwritten[0] not in running:
            results.write(unwritten.popleft().result()[0])

    for line in lines:
        unwritten.append(session.loop.run(partial(_run_line, line, answer), ended))
        running.add(unwritten[-1])
        while len(running) >= lanes or len(unwritten) >= lanes * _HELD_PER_LANE:
            wait_for_one()
    while running:
        wait_for_one()


async def _run_line(line: Line, answer: Answer) -> tuple[Record, int]:
    """Also returns the tokens generated. Raises only if the engine is gone."""
    entry, pause = {}, _FIRST_PAUSE_SECONDS
    try:
        entry = line.decode()
        route, body = unpack_request(entry)
    except InvalidRequestError as error:
        refusal = msgspec.json.encode(describe_error(error)[1])
        return make_record(line, entry.get("custom_id"), None, refusal), 0
    while True:
        try:
            status, reply = await answer(route, msgspec.json.encode(body))
        except OverloadedError:  # no fault of the line's
            await asyncio.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
        else:
            usage = msgspec.json.decode(reply, type=_HasUsage).usage
            tokens = usage.completion_tokens + usage.output_tokens
            return make_record(line, entry["custom_id"], status, reply), tokens
