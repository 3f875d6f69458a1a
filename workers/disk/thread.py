"""The thread that carries out the core's transfers, between the files and the caches.

Each record passes through a buffer. The caches are touched only in the brief copy to or from that,
so a transfer can be cancelled at once however slow the disk is, and a damaged record never enters.
"""

import logging
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec
import numpy as np

from camshaft.protocol.links import WorkerLinks
from camshaft.protocol.messages import DiskCache
from camshaft.protocol.ring import RingReader, RingWriter
from camshaft.protocol.transfers import STATE_SUFFIX, Transfer, Transferred
from camshaft.workers.backends.interface import Backend, Bytes
from camshaft.workers.disk.folder import Folder
from camshaft.workers.disk.segments import Segments

logger = logging.getLogger(__name__)

_LISTING_SECONDS = 1.0  # how long a start waits to learn what is on the disk
_RETRY_SECONDS = 60.0  # after a write has failed


class DiskThread:
    def __init__(self, path: Path, identity: str, backends: Sequence[Backend]) -> None:
        """A record holds the bytes of all `backends`: the model's, and any draft model's."""
        self._backends = backends
        self._folder = Folder(path, backends[0].config.kv_disk_bytes)
        self.sizes = DiskCache(
            block_bytes=sum(each.block_bytes(is_state=False) for each in backends),
            state_bytes=sum(each.block_bytes(is_state=True) for each in backends),
        )
        self._blocks = Segments(self._folder, identity, self.sizes.block_bytes)
        self._states = Segments(self._folder, f"{identity}-state", self.sizes.state_bytes)
        self._copying = threading.Lock()
        self._cancelled = 0
        self._retry_at = 0.0
        self._has_warned = False

    def start(self, links: WorkerLinks) -> None:
        listed = threading.Event()
        threading.Thread(target=self._serve, args=[links, listed], daemon=True).start()
        listed.wait(_LISTING_SECONDS)

    def cancel(self, transfer_id: int) -> None:
        """Once this returns, the transfer will not touch the caches again."""
        self._cancelled = transfer_id
        with self._copying:
            pass

    def run(self, transfer: Transfer) -> Transferred:
        began = time.thread_time()
        move = self._write if transfer.is_write else self._read
        pairs = zip(transfer.keys, transfer.blocks, strict=True)
        done = [key for key, block in pairs if move(transfer.id, key, block)]
        done = [key for key in done if key in self._segments_for(key).places]  # not deleted since
        lost = self._blocks.lost + self._states.lost
        self._blocks.lost.clear()
        self._states.lost.clear()
        return Transferred(done, lost, time.thread_time() - began)

    def list_keys(self) -> Transferred:
        try:
            self._folder.trim()
            self._blocks.load_tables()
            self._states.load_tables()
        except OSError as error:
            self._pause_writing(error)
        return Transferred([*self._blocks.places, *self._states.places], lost=[])

    def _serve(self, links: WorkerLinks, listed: threading.Event) -> None:
        reader = RingReader(links.transfers)
        writer = RingWriter(links.transferred)
        writer.send_and_wait(msgspec.msgpack.encode(self.list_keys()))
        listed.set()
        while True:
            for message in reader.wait_and_receive():
                answer = self.run(msgspec.msgpack.decode(message, type=Transfer))
                writer.send_and_wait(msgspec.msgpack.encode(answer))

    def _read(self, transfer_id: int, key: bytes, block: int) -> bool:
        segments = self._segments_for(key)
        if self._cancelled >= transfer_id or not segments.read(key):
            return False
        with self._copying:
            if self._cancelled >= transfer_id:
                return False
            for backend, part in self._parts(segments):
                backend.import_block(block, segments is self._states, part)
        return True

    def _write(self, transfer_id: int, key: bytes, block: int) -> bool:
        segments = self._segments_for(key)
        if time.monotonic() < self._retry_at:
            return False
        with self._copying:
            if self._cancelled >= transfer_id:
                return False
            for backend, part in self._parts(segments):
                backend.export_block(block, segments is self._states, part)
        try:
            segments.write(key)
        except FileNotFoundError:  # the folder was deleted just now, which its owner may do
            return False
        except OSError as error:
            self._pause_writing(error)
            return False
        return True

    def _segments_for(self, key: bytes) -> Segments:
        return self._states if key.endswith(STATE_SUFFIX) else self._blocks

    def _parts(self, segments: Segments) -> Iterator[tuple[Backend, Bytes]]:
        """Divide the buffer among the back ends."""
        rest = np.frombuffer(segments.record, np.uint8)
        for backend in self._backends:
            if size := backend.block_bytes(is_state=segments is self._states):
                yield backend, rest[:size]
                rest = rest[size:]

    def _pause_writing(self, error: OSError) -> None:
        self._retry_at = time.monotonic() + _RETRY_SECONDS
        if not self._has_warned:
            self._has_warned = True
            logger.warning("No KV is written to %s for now: %s.", self._folder.path, error.strerror)
