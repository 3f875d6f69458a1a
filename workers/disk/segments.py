"""Keeps one rank's blocks, or its snapshots, in a few large files.

A *segment* is a table of keys and checksums, followed by records of one size. A record is written
before its entry, and neither is ever changed. Nothing is synced: the checksum covers the record,
its key and the engine's identity, so whatever a crash or anybody else leaves behind is noticed.
"""

import contextlib
import os
import struct
import time
from typing import NamedTuple

from xxhash import xxh3_64_intdigest

from camshaft.protocol.transfers import KEY_BYTES
from camshaft.workers.disk.folder import SUFFIX, Folder

ENTRY = struct.Struct(f"<{KEY_BYTES}sQ")
_NO_KEY = bytes(KEY_BYTES)
_SEGMENTS_IN_FOLDER = 256  # few enough to list at every start, and to count before making one


class _Place(NamedTuple):
    segment: str
    offset: int
    checksum: int


class Segments:
    def __init__(self, folder: Folder, identity: str, record_bytes: int) -> None:
        self.record = memoryview(bytearray(record_bytes))  # what is read, or is to be written
        self._folder = folder
        self._prefix = f"{identity}-{record_bytes}-"
        self._slot_bytes = ENTRY.size + record_bytes
        self._capacity = max(folder.limit // _SEGMENTS_IN_FOLDER // self._slot_bytes, 1)
        self.places: dict[bytes, _Place] = {}
        self.lost: list[bytes] = []  # keys that have left `places`. The caller empties it
        self._keys_in: dict[str, list[bytes]] = {}  # by segment
        self._current = ""  # the segment that is being filled

    def load_tables(self) -> None:
        """Learn what the folder has. A key's later record replaces an earlier, damaged one."""
        for name in sorted(self._folder.names()):
            if name.startswith(self._prefix):
                with contextlib.suppress(OSError, struct.error):
                    self._load_table(name)

    def read(self, key: bytes) -> bool:
        """Fill `record`. Returns False, and forgets the key, if it is missing or damaged."""
        if not (place := self.places.get(key)):
            return False
        try:
            with self._folder.open(place.segment, os.O_RDONLY) as file:
                size = os.preadv(file, [self.record], place.offset)
                with contextlib.suppress(OSError):  # the disk may be read-only
                    os.utime(file)  # the segments used last are deleted last
            if size == len(self.record) and self._checksum(key) == place.checksum:
                return True
        except OSError:
            self._forget_segment(place.segment)
        self._forget(key)
        return False

    def write(self, key: bytes) -> None:
        """Save `record`. Raises `OSError` if it can't."""
        if not self._has_room():
            name = f"{self._prefix}{time.time_ns()}-{os.getpid()}{SUFFIX}"
            self._folder.create(name, self._capacity * self._slot_bytes)
            for segment in self._keys_in.keys() - self._folder.names():
                self._forget_segment(segment)
            self._current = name
            self._keys_in[name] = []
        keys = self._keys_in[self._current]
        offset = self._capacity * ENTRY.size + len(keys) * len(self.record)
        place = _Place(self._current, offset, self._checksum(key))
        with self._folder.open(self._current, os.O_WRONLY) as file:
            os.pwrite(file, self.record, offset)
            os.pwrite(file, ENTRY.pack(key, place.checksum), len(keys) * ENTRY.size)
        keys.append(key)
        self.places[key] = place

    def _has_room(self) -> bool:
        keys = self._keys_in.get(self._current)
        if keys is None or len(keys) == self._capacity:
            return False
        return (self._folder.path / self._current).exists()

    def _load_table(self, name: str) -> None:
        with self._folder.open(name, os.O_RDONLY) as file:
            table_bytes = os.fstat(file).st_size // self._slot_bytes * ENTRY.size
            table = os.pread(file, table_bytes, 0)
        keys = self._keys_in[name] = []
        for index, (key, checksum) in enumerate(ENTRY.iter_unpack(table)):
            if key != _NO_KEY:
                keys.append(key)
                self.places[key] = _Place(name, table_bytes + index * len(self.record), checksum)

    def _checksum(self, key: bytes) -> int:
        return xxh3_64_intdigest(self.record, seed=xxh3_64_intdigest(self._prefix.encode() + key))

    def _forget_segment(self, name: str) -> None:
        for key in self._keys_in.pop(name, ()):
            if key in self.places and self.places[key].segment == name:
                self._forget(key)

    def _forget(self, key: bytes) -> None:
        if self.places.pop(key, None):
            self.lost.append(key)
