"""The record that answers one line of a batch file."""

import uuid
from typing import Any, NamedTuple

import msgspec

FORMAT_VERSION = 1


class Record(msgspec.Struct, kw_only=True):
    format_version: int
    line: int
    line_digest: str
    id: str
    custom_id: Any
    response: Any
    error: dict[str, Any] | None


class Entry(NamedTuple):
    """A line that has been read."""

    number: int
    digest: str
    custom_id: Any
    route: str = ""
    body: bytes = b""  # JSON


class Result(NamedTuple):
    record: bytes  # a line of JSON, without its end
    is_error: bool
    input_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    reasoning_tokens: int = 0


class _Details(msgspec.Struct, frozen=True):
    cached_tokens: int = 0
    reasoning_tokens: int = 0


class _Usage(msgspec.Struct, frozen=True):
    """The first four are the names in completions, and the rest those in responses."""

    prompt_tokens: int = 0
    completion_tokens: int = 0
    prompt_tokens_details: _Details | None = None
    completion_tokens_details: _Details | None = None
    input_tokens: int = 0
    output_tokens: int = 0
    input_tokens_details: _Details | None = None
    output_tokens_details: _Details | None = None


class _HasUsage(msgspec.Struct):
    usage: _Usage = _Usage()


class _HasLine(msgspec.Struct):
    line: int


def read_line_number(record: bytes) -> int:
    return msgspec.json.decode(record, type=_HasLine).line


def make_result(entry: Entry, status: int | None, body: bytes) -> Result:
    """`body` is the API's, in JSON. `status` is None if the line never got that far."""
    request_id, error, response = uuid.uuid4().hex, None, None
    if status:
        response = {"status_code": status, "request_id": request_id, "body": msgspec.Raw(body)}
    if status != 200:
        cause = msgspec.json.decode(body)["error"]
        error = {
            "code": cause["type"],
            "message": f"Line {entry.number}: {cause['message']}",
            "param": cause["param"],
            "line": entry.number,
        }
    record = Record(
        format_version=FORMAT_VERSION,
        line=entry.number,
        line_digest=entry.digest,
        id=f"batch_req_{request_id}",
        custom_id=entry.custom_id,
        response=response,
        error=error,
    )
    usage = msgspec.json.decode(body, type=_HasUsage).usage
    of_input = usage.prompt_tokens_details or usage.input_tokens_details or _Details()
    of_output = usage.completion_tokens_details or usage.output_tokens_details or _Details()
    return Result(
        msgspec.json.encode(record),
        is_error=status != 200,
        input_tokens=usage.prompt_tokens + usage.input_tokens,
        cached_tokens=of_input.cached_tokens,
        output_tokens=usage.completion_tokens + usage.output_tokens,
        reasoning_tokens=of_output.reasoning_tokens,
    )
