"""A stored batch, as the database holds it and as the API shows it.

The structs here are saved as JSON, so their field names are part of the state folder's format.
"""

import contextlib
import time
import zlib
from typing import Any, Literal

import msgspec

from camshaft.frontend.apis.bodies import Json
from camshaft.frontend.batches.stored.folder import Statement, time_of

Phase = Literal[
    "validating", "in_progress", "finalizing", "cancelling", "completed", "failed", "cancelled"
]
_TIMED = "in_progress", "finalizing", "completed", "failed", "expired", "cancelling", "cancelled"


COLUMNS = "id, owner, has_ended, batch, checksum"
_DAMAGED = (
    "The batch's record is damaged on the server's disk. The results that it had, if any, are in "
    "the list of files, under names that begin with its id."
)


class Problem(msgspec.Struct):
    """An item of the API's `errors` list."""

    code: str
    message: str
    param: str | None = None
    line: int | None = None


class Progress(msgspec.Struct):
    """The number of results, the sum of each field of `Result` but `record`, and one count more."""

    results: int = 0
    errors: int = 0
    input_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    reasoning_tokens: int = 0
    cut_short: int = 0


class ModelIdentity(msgspec.Struct):
    """The model, files and settings that a stored batch's answers depend on."""

    names: list[str]
    weights: str  # a digest
    settings: Json
    # Format 1 lacks these two.
    files: dict[str, int | None] = {}  # checksums of the model's small files. None if absent
    max_model_len: int | None = None  # the limit in force, which the setting may leave open


class StoredBatch(msgspec.Struct, kw_only=True):
    id: str
    owner: str
    endpoint: str
    input_file_id: str
    completion_window: str
    metadata: dict[str, str] | None
    output_life_seconds: int | None
    priority: int
    model: ModelIdentity  # in a daemon with several models it has no weights, and only a seed
    created_at: int
    input_bytes: int | None = None  # format 1 lacks these three
    input_checksum: int | None = None
    first_reservation: int = 0  # the bytes of room that it reserved when it was created
    # The other models that its lines have used so far, by name. "" is for lines that name none.
    models: dict[str, ModelIdentity] = {}
    adapters: dict[str, bytes] = {}  # the digests of those that it may use, by name
    status: Phase = "validating"
    times: dict[str, int] = {}  # when it reached each later status
    total: int = 0  # 0 until its input has been read into its work file
    progress: Progress = msgspec.field(default_factory=Progress)  # stored only once it has ended
    first_error: str | None = None  # the message of the first line that has failed
    problems: list[Problem] = []
    output_file_id: str | None = None
    error_file_id: str | None = None

    @classmethod
    def load(cls, row: tuple[Any, ...]) -> "StoredBatch":
        """Read a row of `COLUMNS`. A damaged row reads as a stored batch that has failed."""
        id, owner, _, stored, checksum = row
        with contextlib.suppress(msgspec.DecodeError, TypeError, ValueError):
            if checksum in (None, zlib.crc32(stored)):  # format 1 has none
                return msgspec.json.decode(stored, type=cls)
        return cls(
            id=id,
            owner=owner if isinstance(owner, str) else "",
            endpoint="",
            input_file_id="",
            completion_window="24h",
            metadata=None,
            output_life_seconds=None,
            priority=0,
            model=ModelIdentity([""], "", {}),
            created_at=time_of(id),
            status="failed",
            problems=[Problem("damaged_batch", _DAMAGED)],
        )

    @property
    def has_ended(self) -> bool:
        return self.status in ("completed", "failed", "cancelled")

    @property
    def all_models(self) -> dict[str, ModelIdentity]:
        return ({"": self.model} if self.model.weights else {}) | self.models

    def moved_to(self, status: Phase, **changes: object) -> "StoredBatch":
        times = {status: int(time.time())} | self.times
        return msgspec.structs.replace(self, status=status, times=times, **changes)

    def upsert(self) -> Statement:
        stored = msgspec.json.encode(self)
        row = self.id, self.owner, self.has_ended, stored, zlib.crc32(stored)
        return f"REPLACE INTO batches ({COLUMNS}) VALUES (?,?,?,?,?)", row

    def describe(self, wait_reason: Problem | None = None) -> Json:
        """Return OpenAI's batch object. A reason to wait is shown in place of the errors."""
        done = self.progress
        problems = [wait_reason] if wait_reason else self.problems
        return {
            "id": self.id,
            "object": "batch",
            "endpoint": self.endpoint,
            "model": next(iter(self.all_models.values()), self.model).names[0],
            "status": self.status,
            "errors": {"object": "list", "data": problems} if problems else None,
            "input_file_id": self.input_file_id,
            "output_file_id": self.output_file_id,
            "error_file_id": self.error_file_id,
            "completion_window": self.completion_window,
            "created_at": self.created_at,
            "expires_at": None,
            **{f"{status}_at": self.times.get(status) for status in _TIMED},
            "request_counts": {
                "total": self.total,
                "completed": done.results - done.errors,
                "failed": done.errors,
            },
            "cut_short": done.cut_short,
            "first_error": self.first_error,
            "usage": {
                "input_tokens": done.input_tokens,
                "input_tokens_details": {"cached_tokens": done.cached_tokens},
                "output_tokens": done.output_tokens,
                "output_tokens_details": {"reasoning_tokens": done.reasoning_tokens},
                "total_tokens": done.input_tokens + done.output_tokens,
            },
            "metadata": self.metadata,
        }
