"""One line of a batch file, from its text to the record that answers it.

`read_lines` yields each `Line`. Decoded and checked, it becomes a `ParsedLine`. `answer_line` runs
that and returns a `Result`, which holds the `Record` for the output file.
"""

import asyncio
import codecs
import contextlib
import hashlib
import io
import json
import re
import uuid
from collections.abc import Awaitable, Callable, Generator
from typing import Any, NamedTuple

import msgspec

from camshaft.errors import InvalidRequestError, OverloadedError
from camshaft.frontend.apis.bodies import (
    DEFAULT_MAX_BODY_BYTES,
    MAX_IMAGE_BYTES_IN_BODY,
    Json,
    decode_object,
    is_over_limit,
)
from camshaft.frontend.requests import checks
from camshaft.frontend.service.interface import MAX_REQUEST_ID_LENGTH

RECORD_FORMAT_VERSION = 1
MAX_LINE_CHARACTERS = DEFAULT_MAX_BODY_BYTES  # besides images
# Concatenated files have a BOM in the middle, and DOS files end with ^Z.
_BLANK = " \t\n\r\f\v\ufeff\xa0\x00\x1a"
_FIRST_BACKOFF_SECONDS = 0.1
_MAX_BACKOFF_SECONDS = 5.0

# Bytes that aren't text become a lone surrogate, which fails their own line and no other.
codecs.register_error("camshaft.mark", lambda error: ("\udc80", error.end))

# Runs one request. It takes a route, a JSON body and the line's name for the log. It returns an
# HTTP status and a JSON body.
Answer = Callable[[str, bytes, str], Awaitable[tuple[int, bytes]]]


class Line(NamedTuple):
    number: int
    text: str

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.text.encode(errors="surrogatepass")).hexdigest()[:16]

    def decode(self) -> Json:
        is_long = len(self.text) > MAX_LINE_CHARACTERS
        if is_long and is_over_limit(self.text.encode("ascii", "replace"), MAX_LINE_CHARACTERS):
            raise InvalidRequestError(
                f"It is over the limit of {MAX_LINE_CHARACTERS} characters, besides "
                f"{MAX_IMAGE_BYTES_IN_BODY} for images."
            )
        try:
            return decode_object(self.text.encode())
        except UnicodeEncodeError as error:
            problem = f"Character {error.start + 1} is not valid text. Save the file as UTF-8."
            raise InvalidRequestError(problem) from None


class ParsedLine(NamedTuple):
    """The request that a line holds. An invalid line has no route or body."""

    number: int
    digest: str
    custom_id: Any
    route: str = ""
    body: bytes = b""  # JSON


class Record(msgspec.Struct, kw_only=True):
    """A line of the output: OpenAI's fields, after three that tie it to its input line."""

    format_version: int
    line: int
    line_digest: str
    id: str
    custom_id: Any
    response: Any
    error: dict[str, Any] | None


class Result(NamedTuple):
    """An encoded `Record` with its token counts. A work file's columns have these names."""

    record: bytes  # JSON, without a newline
    is_error: bool
    input_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    reasoning_tokens: int = 0


def read_lines(file: io.BufferedReader) -> Generator[Line, None, None]:
    """Yield the lines that aren't blank, from a file in UTF-8, UTF-16 or UTF-32.

    Only the start of an overlong line is kept, which is enough for `Line.decode` to refuse it.
    """
    encoding = json.detect_encoding(file.peek(4)[:4])
    text = io.TextIOWrapper(file, encoding, errors="camshaft.mark")
    limit = MAX_LINE_CHARACTERS + MAX_IMAGE_BYTES_IN_BODY + 2
    number = 0
    try:
        while line := text.readline(limit):
            number += 1
            rest = line
            while len(rest) == limit and not rest.endswith("\n"):
                rest = text.readline(limit)
            is_overlong = rest is not line
            if kept := line if is_overlong else line.strip(_BLANK):
                yield Line(number, kept)
    finally:
        if not file.closed:
            text.detach()  # or it would close the file


def full_route(url: str) -> str:
    """Add the /v1 that Azure's batch files leave out."""
    return f"/v1{url}" if re.match(r"/(?!v\d/)", url) else url


def unpack_request(fields: Json) -> tuple[str, Json]:
    """Check a decoded line, and return its route and its body."""
    for name in ("custom_id", "url", "body"):
        if name not in fields:
            raise InvalidRequestError(f"It has no {name}.", name)
    if not isinstance(fields["custom_id"], str | int):
        checks.refuse("custom_id", fields["custom_id"], "a string")
    if checks.text("method", fields.get("method", "POST")).upper() != "POST":
        checks.refuse("method", fields["method"], '"POST"')
    body = checks.json_object("body", fields["body"])
    return full_route(checks.text("url", fields["url"])), body


async def answer_line(line: ParsedLine, answer: Answer) -> Result:
    """Run a line, and retry while the queue is full. It raises only if the engine is gone."""
    backoff = _FIRST_BACKOFF_SECONDS
    name = str(line.custom_id)[:MAX_REQUEST_ID_LENGTH]
    while True:
        try:
            return make_result(line, *await answer(line.route, line.body, name))
        except OverloadedError:
            await asyncio.sleep(backoff)
            backoff = min(2 * backoff, _MAX_BACKOFF_SECONDS)


class _HasUsage(msgspec.Struct):
    usage: Json = {}


def make_result(line: ParsedLine, status: int | None, body: bytes) -> Result:
    """Wrap the API's JSON reply in a record. `status` is None if the line was never sent."""
    request_id = uuid.uuid4().hex
    response = error = None
    if status:
        response = {"status_code": status, "request_id": request_id, "body": msgspec.Raw(body)}
    if status != 200:
        cause = msgspec.json.decode(body)["error"]
        error = {
            "code": cause["type"],
            "message": f"Line {line.number}: {cause['message']}",
            "param": cause["param"],
            "line": line.number,
        }
    record = Record(
        format_version=RECORD_FORMAT_VERSION,
        line=line.number,
        line_digest=line.digest,
        id=f"batch_req_{request_id}",
        custom_id=line.custom_id,
        response=response,
        error=error,
    )
    usage = msgspec.json.decode(body, type=_HasUsage).usage
    # Completions use the first of each pair of names, and responses the second.
    of_input = usage.get("prompt_tokens_details") or usage.get("input_tokens_details") or {}
    of_output = usage.get("completion_tokens_details") or usage.get("output_tokens_details") or {}
    return Result(
        msgspec.json.encode(record),
        is_error=status != 200,
        input_tokens=usage.get("prompt_tokens") or usage.get("input_tokens", 0),
        cached_tokens=of_input.get("cached_tokens", 0),
        output_tokens=usage.get("completion_tokens") or usage.get("output_tokens", 0),
        reasoning_tokens=of_output.get("reasoning_tokens", 0),
    )


class _Choice(msgspec.Struct):
    finish_reason: str | None = None


class _Body(msgspec.Struct):
    choices: list[_Choice] = []  # of a completion
    status: str | None = None  # of a response


class _Response(msgspec.Struct):
    body: _Body


class _HasResponse(msgspec.Struct):
    response: _Response


def is_cut_short(record: bytes) -> bool:
    """Whether a record's answer ran into `max_tokens`, or into the end of the context."""
    if b'"length"' in record or b'"incomplete"' in record:  # spares decoding most records
        with contextlib.suppress(ValueError, msgspec.DecodeError):
            body = msgspec.json.decode(record, type=_HasResponse).response.body
            endings = [body.status, *(choice.finish_reason for choice in body.choices)]
            return "length" in endings or "incomplete" in endings
    return False


def read_error_message(record: bytes) -> str | None:
    error = msgspec.json.decode(record, type=Record).error
    return error["message"] if error else None


class _HasLine(msgspec.Struct):
    line: int


def read_line_number(record: bytes) -> int:
    return msgspec.json.decode(record, type=_HasLine).line
