"""Keeps finished responses in memory, for `previous_response_id` and for retrieval."""

from collections import Counter, OrderedDict
from collections.abc import Collection, Sequence
from typing import NamedTuple, Protocol

MAX_STORED_BYTES = 256 << 20
_BYTES_OF_BOOKKEEPING = 1024  # for each response, so that their number is bounded too


class StoredResponse(NamedTuple):
    id: str
    response: bytes  # JSON
    history: bytes  # a JSON list of all items up to its end, so it needs no earlier response
    previous: str = ""  # the id of the response that it continues
    events: Sequence[bytes] = ()  # server-sent events, which only a background response keeps

    @property
    def size(self) -> int:
        events = sum(map(len, self.events))
        return len(self.response) + len(self.history) + events + _BYTES_OF_BOOKKEEPING


class ResponseStore(Protocol):
    """A daemon's is in its state folder. A server without one has a `MemoryStore`.

    An owner stands for an API key. No owner sees another's responses.
    """

    async def put(self, owner: str, stored: StoredResponse) -> None: ...

    async def get(
        self, owner: str, ids: Collection[str], in_full: str = ""
    ) -> dict[str, StoredResponse]:
        """Return those that exist, by id. Any but the id `in_full` may lack history and events."""

    async def delete(self, owner: str, id: str) -> bool: ...


class MemoryStore:
    """When it is full, the owner who holds the most loses its least recently used response."""

    def __init__(self, max_bytes: int = MAX_STORED_BYTES) -> None:
        self._max_bytes = max_bytes
        self._owned: dict[str, OrderedDict[str, StoredResponse]] = {}
        self._bytes = Counter[str]()

    async def put(self, owner: str, stored: StoredResponse) -> None:
        await self.delete(owner, stored.id)
        self._owned.setdefault(owner, OrderedDict())[stored.id] = stored
        self._bytes[owner] += stored.size
        while self._bytes.total() > self._max_bytes:
            [(largest, _)] = self._bytes.most_common(1)
            await self.delete(largest, next(iter(self._owned[largest])))

    async def get(
        self, owner: str, ids: Collection[str], in_full: str = ""
    ) -> dict[str, StoredResponse]:
        owned = self._owned.get(owner, OrderedDict())
        found = {id: owned[id] for id in ids if id in owned}
        for id in found:
            owned.move_to_end(id)
        return found

    async def delete(self, owner: str, id: str) -> bool:
        if not (stored := self._owned.get(owner, OrderedDict()).pop(id, None)):
            return False
        self._bytes[owner] -= stored.size
        if not self._owned[owner]:
            del self._owned[owner], self._bytes[owner]
        return True

    async def change_owner(self, old: str, new: str) -> None:
        for stored in list(self._owned.get(old, {}).values()):
            await self.delete(old, stored.id)
            await self.put(new, stored)
