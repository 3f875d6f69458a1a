"""Reads the lines of a batch file, however it was saved, without holding more than one."""

import codecs
import hashlib
import io
import json
import re
from collections.abc import Generator
from typing import NamedTuple

from camshaft.errors import InvalidRequestError
from camshaft.frontend.apis.bodies import DEFAULT_MAX_BODY_BYTES, Json, decode_object
from camshaft.frontend.requests import checks

MAX_LINE_CHARACTERS = DEFAULT_MAX_BODY_BYTES
_BLANK = " \t\n\r\f\v\ufeff\xa0\x00\x1a"  # joined files have a BOM in the middle; DOS ends on ^Z

# Bytes that aren't text become a lone surrogate, which fails their own line and no other.
codecs.register_error("camshaft.mark", lambda error: ("\udc80", error.end))


class Line(NamedTuple):
    number: int
    text: str

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.text.encode(errors="surrogatepass")).hexdigest()[:16]

    def decode(self) -> Json:
        if len(self.text) > MAX_LINE_CHARACTERS:
            raise InvalidRequestError(f"It is over the limit of {MAX_LINE_CHARACTERS} characters.")
        try:
            return decode_object(self.text.encode())
        except UnicodeEncodeError as error:
            problem = f"Character {error.start + 1} is not valid text. Save the file as UTF-8."
            raise InvalidRequestError(problem) from None


def read_lines(file: io.BufferedReader) -> Generator[Line, None, None]:
    """Blank lines are left out, but count in the numbers."""
    encoding = json.detect_encoding(file.peek(4)[:4])
    text = io.TextIOWrapper(file, encoding, errors="camshaft.mark")
    number, limit = 0, MAX_LINE_CHARACTERS + 2
    try:
        while line := text.readline(limit):
            number, rest = number + 1, line
            while len(rest) == limit and not rest.endswith("\n"):
                rest = text.readline(limit)
            if kept := line if rest is not line else line.strip(_BLANK):
                yield Line(number, kept)
    finally:
        if not file.closed:
            text.detach()  # or it would close the file


def full_route(url: str) -> str:
    """Azure's files leave out the /v1."""
    return f"/v1{url}" if re.match(r"/(?!v\d/)", url) else url


def unpack_request(entry: Json) -> tuple[str, Json]:
    """The route and the body."""
    for name in ("custom_id", "url", "body"):
        if name not in entry:
            raise InvalidRequestError(f"It has no {name}.", name)
    if not isinstance(entry["custom_id"], str | int):
        checks.refuse("custom_id", entry["custom_id"], "a string")
    if checks.text("method", entry.get("method", "POST")).upper() != "POST":
        checks.refuse("method", entry["method"], '"POST"')
    if not isinstance(entry["body"], dict):
        checks.refuse("body", entry["body"], "an object")
    return full_route(checks.text("url", entry["url"])), entry["body"]
