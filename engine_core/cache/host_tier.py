"""The prefix cache's second tier: blocks of evicted requests, kept in the host's memory."""

from collections import OrderedDict

from camshaft.protocol.steps import BlockCopy


class HostTier:
    """Workers make `copies` in order, before a step's rows. So a block is saved before it is
    overwritten, and a place on the host can be reused as soon as its load is ordered.
    """

    def __init__(self, num_blocks: int) -> None:
        self._free = list(range(num_blocks))
        self._place_of: OrderedDict[bytes, int] = OrderedDict()  # by hash, oldest first
        self._copies: list[BlockCopy] = []

    def __contains__(self, digest: bytes) -> bool:
        return digest in self._place_of

    def save(self, digest: bytes, block: int) -> None:
        if digest not in self._place_of and (self._free or self._place_of):
            place = self._free.pop() if self._free else self._place_of.popitem(last=False)[1]
            self._place_of[digest] = place
            self._copies.append(BlockCopy(block, place, to_host=True))

    def claim(self, digests: list[bytes]) -> list[int]:
        """Reserve the host blocks of these hashes, so that `save` can't reuse them before
        `load`.
        """
        return [self._place_of.pop(digest) for digest in digests]

    def load(self, place: int, block: int) -> None:
        self._copies.append(BlockCopy(block, place, to_host=False))
        self._free.append(place)

    def take_copies(self) -> list[BlockCopy]:
        copies, self._copies = self._copies, []
        return copies
