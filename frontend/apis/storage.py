"""What the routes for files and batches need. `batches/stored/` provides it.

An *owner* stands for an API key, or for its name if it has one. Nobody sees another's files or
batches.
"""

import re
from collections.abc import Mapping
from contextlib import AbstractAsyncContextManager
from typing import BinaryIO, NamedTuple, Protocol

from camshaft.frontend.apis.bodies import Json
from camshaft.frontend.apis.priorities import Allowance
from camshaft.frontend.requests import checks


class Page(NamedTuple):
    """Which part of a list is wanted."""

    after: str | None
    limit: int
    is_ascending: bool

    @classmethod
    def read(cls, query: Mapping[str, str], default_limit: int, most: int) -> "Page":
        limit, order = query.get("limit", str(default_limit)), query.get("order", "desc")
        if not re.fullmatch("[0-9]{1,9}", limit) or not 1 <= int(limit) <= most:
            checks.refuse("limit", limit, f"a whole number from 1 to {most}")
        if order not in ("asc", "desc"):
            checks.refuse("order", order, "asc or desc")
        return cls(query.get("after") or None, int(limit), order == "asc")

    def wrap(self, items: list[Json]) -> Json:
        """`items` has one beyond the limit, if there are more."""
        data = items[: self.limit]
        first, last = (data[0]["id"], data[-1]["id"]) if data else (None, None)
        ends = {"first_id": first, "last_id": last, "has_more": len(items) > self.limit}
        return {"object": "list", "data": data, **ends}


class Upload(Protocol):
    async def write(self, data: bytes) -> None: ...

    async def keep(self, owner: str, filename: str, fields: Mapping[str, str]) -> Json:
        """Returns once it is safely on the disk. `fields` are the form's others."""


class Files(Protocol):
    def upload(self, expected_bytes: int) -> AbstractAsyncContextManager[Upload]:
        """Unless it is kept, nothing is left of it."""

    async def list(self, owner: str, page: Page, purpose: str | None) -> Json: ...

    async def retrieve(self, owner: str, id: str) -> Json: ...

    async def open(self, owner: str, id: str) -> BinaryIO: ...

    async def delete(self, owner: str, id: str) -> Json: ...


class Batches(Protocol):
    async def create(self, allowance: Allowance, body: Json) -> Json: ...

    async def list(self, owner: str, page: Page) -> Json: ...

    async def retrieve(self, owner: str, id: str) -> Json: ...

    async def cancel(self, owner: str, id: str) -> Json: ...


class Storage(NamedTuple):
    files: Files
    batches: Batches
