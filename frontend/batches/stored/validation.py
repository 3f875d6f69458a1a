"""Reads a batch's input into its work file, and puts lines that share a prefix side by side."""

import hashlib
import reprlib
import threading
import zlib
from contextlib import closing, suppress
from functools import partial
from io import BufferedReader

import msgspec

from camshaft.errors import InvalidRequestError
from camshaft.frontend.apis.bodies import Json
from camshaft.frontend.apis.neutral.generation import MAX_SEQUENCES
from camshaft.frontend.batches.lines import Line, read_lines, unpack_request
from camshaft.frontend.batches.records import Entry
from camshaft.frontend.batches.stored.batch import Batch, Problem
from camshaft.frontend.batches.work_file import Request, WorkFile
from camshaft.frontend.requests import checks

MAX_LINES = 1_000_000
MAX_PROBLEMS = 1000
MAX_CUSTOM_ID_CHARACTERS = 1024
_PROMPT_FIELDS = "cache_salt", "tools", "instructions", "messages", "input", "prompt"
_SHORTEST_LINE_BYTES = 40
_SAMPLED_CHARACTERS = 1 << 17
USUAL_RECORD_BYTES = 1000
_BYTES_PER_CHOICE, _BYTES_BESIDE_VECTOR, _BYTES_PER_DECIMAL = 200, 60, 22
_FIRST_PIECE_BYTES, _GROWTH = 32, 1.3


def estimate_lines(file: BufferedReader) -> int:
    """About how many requests a file has. It is far quicker than reading them."""
    pieces = iter(partial(file.read, 1 << 20), b"")
    ends = sum(max(piece.count(b"\n"), piece.count(b"\r")) for piece in pieces)
    return min(ends + 1, file.tell() // _SHORTEST_LINE_BYTES, MAX_LINES)


def estimate_record_bytes(file: BufferedReader, vector_size: int) -> int:
    """The mean size of a result, as far as the first requests decide it.

    They fix the number of vectors and of choices. The length of an answer can't be foreseen.
    """
    sizes, sampled = [], 0
    file.seek(0)
    with closing(read_lines(file)) as lines:
        for line in lines:
            with suppress(InvalidRequestError):  # validation will report it
                sizes.append(_record_bytes(*unpack_request(line.decode()), vector_size))
            if (sampled := sampled + len(line.text)) > _SAMPLED_CHARACTERS:
                break
    return USUAL_RECORD_BYTES + sum(sizes) // max(len(sizes), 1)


def _record_bytes(route: str, body: Json, vector_size: int) -> int:
    """What a result takes beyond that of one short answer."""
    if route != "/v1/embeddings":
        return _BYTES_PER_CHOICE * (min(_count_sequences(body), MAX_SEQUENCES) - 1)
    if isinstance(asked := body.get("dimensions"), int) and 0 < asked < vector_size:
        vector_size = asked
    per_value = 16 / 3 if body.get("encoding_format") == "base64" else _BYTES_PER_DECIMAL
    return int(_count_texts(body.get("input")) * (vector_size * per_value + _BYTES_BESIDE_VECTOR))


def read_input(
    batch: Batch, file: BufferedReader, work: WorkFile, max_bytes: int, stop: threading.Event
) -> tuple[int, list[Problem]] | None:
    """The number of lines, and what is wrong with them. It gives up when `stop` is set.

    Returns None if the work file would be larger than `max_bytes`.
    """
    total, problems = 0, list[Problem]()
    with closing(read_lines(file)) as lines:
        for total, line in enumerate(lines, 1):
            if work.size() + len(line.text.encode(errors="replace")) > max_bytes:
                return None
            if total > MAX_LINES:
                problem = f"The file has more than {MAX_LINES} requests, the limit. Split it."
                problems.append(Problem("too_many_requests", problem, line=line.number))
            elif problem_of_line := _add_line(batch, line, work):
                problems.append(problem_of_line)
            if total > MAX_LINES or len(problems) == MAX_PROBLEMS or stop.is_set():
                break
    if not total:
        problems.append(Problem("empty_file", "The file has no requests."))
    work.commit_requests()
    return total, problems


def _add_line(batch: Batch, line: Line, work: WorkFile) -> Problem | None:
    code = "invalid_json_line"
    try:
        fields, code = line.decode(), "invalid_request"
        (route, body), custom_id = unpack_request(fields), fields["custom_id"]
        if route != batch.endpoint:
            checks.refuse("url", route, f"the batch's endpoint, {batch.endpoint}")
        if len(str(custom_id)) > MAX_CUSTOM_ID_CHARACTERS:
            checks.refuse("custom_id", custom_id, f"at most {MAX_CUSTOM_ID_CHARACTERS} characters")
    except InvalidRequestError as error:
        return Problem(code, f"Line {line.number}: {error}", error.param, line.number)
    if (seed := batch.model.settings.get("seed")) is not None and body.get("seed") is None:
        # The engine would give out seeds in order of arrival, which a restart changes.
        body["seed"] = int.from_bytes(hashlib.sha256(f"{seed} {line.digest}".encode()).digest()[:7])
    entry = Entry(line.number, line.digest, custom_id, route, msgspec.json.encode(body))
    if earlier := work.add_request(Request(entry, running_place(body), _count_sequences(body))):
        problem = (
            f"Line {line.number}: custom_id {reprlib.repr(custom_id)} is on line {earlier} too."
        )
        return Problem("duplicate_custom_id", problem, "custom_id", line.number)
    return None


def running_place(body: Json) -> bytes:
    """A short key by which prompts that begin alike sort together, however long they are.

    It is the checksums of pieces that grow along the prompt. Two keys agree for as long as the
    prompts do, less at most a quarter.
    """
    prompt = memoryview(
        msgspec.json.encode([body.get(name) for name in _PROMPT_FIELDS], order="sorted")
    )
    place, start, end = b"", 0, _FIRST_PIECE_BYTES
    while start < len(prompt):
        place += zlib.crc32(prompt[start:end]).to_bytes(4)
        start, end = end, int(end * _GROWTH)
    return place


def _count_sequences(body: Json) -> int:
    """Wrong values are left for the API to refuse."""
    choices, count = body.get("n"), _count_texts(body.get("prompt"))
    return min(count * max(choices, 1), 1 << 30) if isinstance(choices, int) else count


def _count_texts(given: object) -> int:
    """A list of numbers is one text, as token ids."""
    if isinstance(given, list) and given and not isinstance(given[0], int):
        return len(given)
    return 1
