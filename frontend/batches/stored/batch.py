"""A batch as the database holds it, and as the API shows it. Its fields are part of the format."""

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
    code: str
    message: str
    param: str | None = None
    line: int | None = None


class Progress(msgspec.Struct):
    """The number of results, and then the sum of each field of `Result` after the record."""

    results: int = 0
    errors: int = 0
    input_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    reasoning_tokens: int = 0


class ModelIdentity(msgspec.Struct):
    """What a batch's answers depend on."""

    names: list[str]
    weights: str  # a digest
    settings: Json
    # Format 1 lacks these two.
    files: dict[str, int | None] = {}  # checksums of the model's small files. None: there was none
    max_model_len: int | None = None  # the limit in force, which the setting may leave open


class Batch(msgspec.Struct, kw_only=True):
    id: str
    owner: str
    endpoint: str
    input_file_id: str
    completion_window: str
    metadata: dict[str, str] | None
    output_life_seconds: int | None
    priority: int
    model: ModelIdentity
    created_at: int
    input_bytes: int | None = None  # format 1 lacks these three
    input_checksum: int | None = None
    first_reservation: int = 0  # in bytes
    status: Phase = "validating"
    times: dict[str, int] = {}  # at which it reached each later status
    total: int = 0  # 0 until its input has been read into its work file
    progress: Progress = msgspec.field(default_factory=Progress)  # stored only once it has ended
    problems: list[Problem] = []
    output_file_id: str | None = None
    error_file_id: str | None = None

    @classmethod
    def load(cls, row: tuple[Any, ...]) -> "Batch":
        """Reads a row of `COLUMNS`. A damaged one reads as a batch that has failed."""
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

    def moved_to(self, status: Phase, **changes: object) -> "Batch":
        times = {status: int(time.time())} | self.times
        return msgspec.structs.replace(self, status=status, times=times, **changes)

    def saving(self) -> Statement:
        stored = msgspec.json.encode(self)
        row = self.id, self.owner, self.has_ended, stored, zlib.crc32(stored)
        return f"REPLACE INTO batches ({COLUMNS}) VALUES (?,?,?,?,?)", row

    def describe(self, waits_because: Problem | None = None) -> Json:
        done, problems = self.progress, [waits_because] if waits_because else self.problems
        return {
            "id": self.id,
            "object": "batch",
            "endpoint": self.endpoint,
            "model": self.model.names[0],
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
            "usage": {
                "input_tokens": done.input_tokens,
                "input_tokens_details": {"cached_tokens": done.cached_tokens},
                "output_tokens": done.output_tokens,
                "output_tokens_details": {"reasoning_tokens": done.reasoning_tokens},
                "total_tokens": done.input_tokens + done.output_tokens,
            },
            "metadata": self.metadata,
        }
