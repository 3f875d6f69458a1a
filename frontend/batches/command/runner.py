"""Feeds the input's lines to the engine, and hands each result to the output as it comes."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import msgspec

from camshaft.errors import InvalidRequestError
from camshaft.frontend.apis.openai.reply import describe_error
from camshaft.frontend.batches.command.output_file import OutputFile
from camshaft.frontend.batches.lines import (
    Answer,
    Line,
    ParsedLine,
    Result,
    answer_line,
    make_result,
    unpack_request,
)
from camshaft.frontend.library.loop_thread import CallerThread, LoopThread
from camshaft.frontend.service.feeder import Feeder


class Destination(NamedTuple):
    """The engine or daemon that answers the lines, and the event loop that talks to it."""

    loop: LoopThread
    answer: Answer
    max_open_lines: int


def run_lines(
    lines: Iterator[Line],
    output: OutputFile,
    destination: Destination,
    advance: Callable[[int], None],
    retries_errors: bool,
) -> None:
    """Answer all lines. Files are used on this thread, since a pipe or disk could stall a loop."""
    this_thread = CallerThread()
    numbered_lines = enumerate(lines, output.records)

    def read_next_unanswered() -> tuple[int, Line] | None:
        for index, line in numbered_lines:
            early = output.find_early(index, line)
            if not early or (early.is_error and retries_errors):
                return index, line
            output.add(index, early, is_kept=True)
            advance(0)
        return None

    def save(index: int, result: Result) -> None:
        output.add(index, result)
        advance(result.output_tokens)

    async def run_line(index: int, line: Line) -> None:
        this_thread.post(partial(save, index, await _parse_and_answer(line, destination.answer)))

    async def run_all() -> None:
        async with Feeder(destination.max_open_lines).feed() as feed:
            while numbered_line := await this_thread.ask(read_next_unanswered):
                await feed.start(partial(run_line, *numbered_line))

    destination.loop.call(run_all, this_thread)


async def _parse_and_answer(line: Line, answer: Answer) -> Result:
    fields = {}
    try:
        fields = line.decode()
        route, body = unpack_request(fields)
    except InvalidRequestError as error:
        refusal = msgspec.json.encode(describe_error(error)[1])
        invalid = ParsedLine(line.number, line.digest, fields.get("custom_id"))
        return make_result(invalid, None, refusal)
    data = msgspec.json.encode(body)
    parsed = ParsedLine(line.number, line.digest, fields["custom_id"], route, data)
    return await answer_line(parsed, answer)
