"""A cache that holds the most recently used values, up to a number of bytes."""

from collections import OrderedDict
from threading import Lock
from typing import Generic, TypeVar

Key = TypeVar("Key")
Value = TypeVar("Value")


class SizedCache(Generic[Key, Value]):
    """Any thread may use it."""

    def __init__(self, max_bytes: int) -> None:
        self._room = max_bytes
        self._entries = OrderedDict[Key, tuple[Value, int]]()  # least recently used first
        self._lock = Lock()

    def get(self, key: Key) -> Value | None:
        with self._lock:
            if key not in self._entries:
                return None
            self._entries.move_to_end(key)
            return self._entries[key][0]

    def put(self, key: Key, value: Value, size: int) -> None:
        with self._lock:
            if key not in self._entries:
                self._entries[key] = value, size
                self._room -= size
            while self._room < 0:
                _, (_, freed) = self._entries.popitem(last=False)
                self._room += freed
