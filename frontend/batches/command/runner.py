"""Keeps the engine fed from the input, and hands each result to the output as it comes."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future
from functools import partial
from queue import SimpleQueue
from typing import NamedTuple

import msgspec

from camshaft.errors import InvalidRequestError
from camshaft.frontend.apis.openai.reply import describe_error
from camshaft.frontend.batches.answering import Answer, answer_entry
from camshaft.frontend.batches.command.output_file import OutputFile
from camshaft.frontend.batches.lines import Line, unpack_request
from camshaft.frontend.batches.records import Entry, Result, make_result
from camshaft.frontend.library.loop_thread import LoopThread
from camshaft.frontend.service.threads import take_interruptibly


class Destination(NamedTuple):
    """Where lines go to be answered."""

    loop: LoopThread
    answer: Answer
    lanes: int  # lines to have open at once


def run_lines(
    lines: Iterator[Line],
    output: OutputFile,
    destination: Destination,
    advance: Callable[[int], None],
    retries_errors: bool,
) -> None:
    running: dict[Future[Result], int] = {}  # with each one's index
    ended = SimpleQueue[Future[Result]]()

    def take_one() -> None:
        result = (future := take_interruptibly(ended)).result()
        output.add(running.pop(future), result)
        advance(result.output_tokens)

    for index, line in enumerate(lines, output.records):
        if (early := output.find_early(index, line)) and not (early.is_error and retries_errors):
            output.add(index, early, is_kept=True)
            advance(0)
        else:
            running[destination.loop.run(partial(_run_line, line, destination.answer), ended)] = (
                index
            )
        while len(running) >= destination.lanes or not ended.empty():
            take_one()
    while running:
        take_one()


async def _run_line(line: Line, answer: Answer) -> Result:
    fields = {}
    try:
        fields = line.decode()
        route, body = unpack_request(fields)
    except InvalidRequestError as error:
        refusal = msgspec.json.encode(describe_error(error)[1])
        return make_result(Entry(line.number, line.digest, fields.get("custom_id")), None, refusal)
    entry = Entry(line.number, line.digest, fields["custom_id"], route, msgspec.json.encode(body))
    return await answer_entry(entry, answer)
