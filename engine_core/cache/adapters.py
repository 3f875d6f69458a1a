"""Decides which LoRA adapters the workers hold: those in use, and then the most recently used."""

from collections.abc import Collection

from camshaft.engine_core.request import Lease
from camshaft.protocol.messages import Adapter
from camshaft.protocol.steps import DropAdapter, LoadAdapter


class AdapterPool:
    def __init__(self, spare_bytes: int) -> None:
        self._spare_bytes = spare_bytes
        self._room = spare_bytes
        self._sizes: dict[bytes, int] = {}  # by digest, least recently used first
        self.loading: set[bytes] = set()
        self._orders: list[LoadAdapter | DropAdapter] = []

    def set_room(self, size: int) -> None:
        self._room = min(size, self._spare_bytes)

    def take_orders(self) -> list[LoadAdapter | DropAdapter]:
        """The messages for the workers, which must get them before the next step."""
        orders, self._orders = self._orders, []
        return orders

    def touch(self, adapter: Adapter) -> bool:
        """Note a use, and return whether the adapter is loaded or on its way."""
        if is_held := adapter.digest in self._sizes:
            self._sizes[adapter.digest] = self._sizes.pop(adapter.digest)
        return is_held

    def load(
        self, adapter: Adapter, running: Collection[Lease], displaceable: Collection[Lease]
    ) -> list[Lease] | None:
        """Begin to load an adapter. Returns the leases that must give way, or None if it must wait.

        An adapter that would be alone always fits, or its request could never run.
        """
        used = {each.adapter_digest for each in running}
        kept = {each.adapter_digest for each in {*running} - {*displaceable}} & self._sizes.keys()
        if kept and adapter.size + sum(map(self._sizes.__getitem__, kept)) > self._room:
            return None
        for digest in sorted(self._sizes, key=used.__contains__):
            if digest not in kept and adapter.size + sum(self._sizes.values()) > self._room:
                self.drop(digest)
        self._sizes[adapter.digest] = adapter.size
        self.loading.add(adapter.digest)
        self._orders.append(LoadAdapter(adapter))
        lost = used - self._sizes.keys() - {b""}
        return [each for each in displaceable if each.adapter_digest in lost]

    def drop(self, digest: bytes) -> None:
        del self._sizes[digest]
        self.loading.discard(digest)
        self._orders.append(DropAdapter(digest))
