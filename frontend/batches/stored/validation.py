"""Validates a stored batch's input, estimates its size, and reads it into the work file.

Lines are sorted by model, so that each is loaded once, and then so that those with a common prefix
run together and hit the prefix cache.
"""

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
from camshaft.frontend.batches.lines import Line, ParsedLine, read_lines, unpack_request
from camshaft.frontend.batches.stored.batch import Problem, StoredBatch
from camshaft.frontend.batches.work_file import Request, WorkFile
from camshaft.frontend.requests import checks

MAX_LINES = 1_000_000
MAX_PROBLEMS = 1000
MAX_CUSTOM_ID_CHARACTERS = 1024
_PROMPT_FIELDS = "cache_salt", "tools", "instructions", "messages", "input", "prompt"
_SHORTEST_LINE_BYTES = 40
_SAMPLED_CHARACTERS = 1 << 17
USUAL_RECORD_BYTES = 1000
_BYTES_PER_CHOICE = 200
_BYTES_BESIDE_VECTOR = 60
_BYTES_PER_DECIMAL = 22
_FIRST_PIECE_BYTES = 32
_PIECE_GROWTH = 1.3


def estimate_lines(file: BufferedReader) -> int:
    """Estimate a file's requests from its line ends, which is far quicker than reading them."""
    pieces = iter(partial(file.read, 1 << 20), b"")
    ends = sum(max(piece.count(b"\n"), piece.count(b"\r")) for piece in pieces)
    return min(ends + 1, file.tell() // _SHORTEST_LINE_BYTES, MAX_LINES)


def estimate_record_bytes(file: BufferedReader, vector_size: int) -> int:
    """Estimate the mean size of a record from the first requests.

    They fix the number of vectors and of choices. The length of an answer can't be foreseen.
    """
    sizes = []
    sampled = 0
    file.seek(0)
    with closing(read_lines(file)) as lines:
        for line in lines:
            with suppress(InvalidRequestError):  # validation will report it
                sizes.append(_extra_record_bytes(*unpack_request(line.decode()), vector_size))
            if (sampled := sampled + len(line.text)) > _SAMPLED_CHARACTERS:
                break
    return USUAL_RECORD_BYTES + sum(sizes) // max(len(sizes), 1)


def _extra_record_bytes(route: str, body: Json, vector_size: int) -> int:
    """Estimate how much larger a request's record is than that of one short answer."""
    if route != "/v1/embeddings":
        return _BYTES_PER_CHOICE * (min(_count_sequences(body), MAX_SEQUENCES) - 1)
    if isinstance(asked := body.get("dimensions"), int) and 0 < asked < vector_size:
        vector_size = asked
    per_value = 16 / 3 if body.get("encoding_format") == "base64" else _BYTES_PER_DECIMAL
    return int(_count_texts(body.get("input")) * (vector_size * per_value + _BYTES_BESIDE_VECTOR))


def read_input(
    batch: StoredBatch, file: BufferedReader, work: WorkFile, max_bytes: int, stop: threading.Event
) -> tuple[int, list[Problem]] | None:
    """Add the input's lines to the work file, and return their number and their problems.

    It stops early once `stop` is set, and returns None if the work file would outgrow `max_bytes`.
    """
    total = 0
    problems: list[Problem] = []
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


def _add_line(batch: StoredBatch, line: Line, work: WorkFile) -> Problem | None:
    code = "invalid_json_line"
    try:
        fields = line.decode()
        code = "invalid_request"
        route, body = unpack_request(fields)
        custom_id = fields["custom_id"]
        if route != batch.endpoint:
            checks.refuse("url", route, f"the batch's endpoint, {batch.endpoint}")
        if len(str(custom_id)) > MAX_CUSTOM_ID_CHARACTERS:
            checks.refuse("custom_id", custom_id, f"at most {MAX_CUSTOM_ID_CHARACTERS} characters")
    except InvalidRequestError as error:
        return Problem(code, f"Line {line.number}: {error}", error.param, line.number)
    if (seed := batch.model.settings.get("seed")) is not None and body.get("seed") is None:
        # The engine would give out seeds in order of arrival, which a restart changes.
        body["seed"] = int.from_bytes(hashlib.sha256(f"{seed} {line.digest}".encode()).digest()[:7])
    parsed = ParsedLine(line.number, line.digest, custom_id, route, msgspec.json.encode(body))
    if earlier := work.add_request(Request(parsed, prefix_sort_key(body), _count_sequences(body))):
        problem = (
            f"Line {line.number}: custom_id {reprlib.repr(custom_id)} is on line {earlier} too."
        )
        return Problem("duplicate_custom_id", problem, "custom_id", line.number)
    return None


def prefix_sort_key(body: Json) -> bytes:
    """Make a short key by which prompts that begin alike sort together, however long they are.

    The key joins the checksums of ever longer pieces of the prompt. Two keys agree over at least
    three quarters of their prompts' common prefix.
    """
    prompt = memoryview(
        msgspec.json.encode([body.get(name) for name in _PROMPT_FIELDS], order="sorted")
    )
    key = zlib.crc32(msgspec.json.encode(body.get("model"))).to_bytes(4)
    start = 0
    end = _FIRST_PIECE_BYTES
    while start < len(prompt):
        key += zlib.crc32(prompt[start:end]).to_bytes(4)
        start, end = end, int(end * _PIECE_GROWTH)
    return key


def _count_sequences(body: Json) -> int:
    """Count a request's prompts times `n`. Invalid values are left for the API to refuse."""
    choices = body.get("n")
    count = _count_texts(body.get("prompt"))
    return min(count * max(choices, 1), 1 << 30) if isinstance(choices, int) else count


def _count_texts(given: object) -> int:
    """Count the texts in a `prompt` or an `input`. A list of token ids is one text."""
    if isinstance(given, list) and given and not isinstance(given[0], int):
        return len(given)
    return 1
