"""The prefix cache's second tier: blocks of evicted requests, kept in the host's memory."""

from collections import OrderedDict
from collections.abc import Callable

from camshaft.protocol.steps import BlockCopy


class HostTier:
    """Tracks which blocks are on the host, and collects the copies for the next step.

    Workers make the copies in order, before the step's rows. So a block is saved before it is
    overwritten, and a host block can be reused as soon as its load is ordered.
    """

    def __init__(self, num_blocks: int) -> None:
        self._free = list(range(num_blocks))
        self._block_of: OrderedDict[bytes, int] = OrderedDict()  # by key, oldest first
        self._copies: list[BlockCopy] = []

    def __contains__(self, key: bytes) -> bool:
        return key in self._block_of

    @property
    def has_copies(self) -> bool:
        return bool(self._copies)

    def save(self, key: bytes, block: int) -> None:
        if key not in self._block_of and (self._free or self._block_of):
            host_block = self._free.pop() if self._free else self._block_of.popitem(last=False)[1]
            self._block_of[key] = host_block
            self._copies.append(BlockCopy(block, host_block, to_host=True))

    def load(self, keys: list[bytes], allocate: Callable[[int], list[int]]) -> list[int]:
        """Allocate blocks, and have the workers fill them from the host."""
        # Take these out first: allocating may save other blocks, which must not replace them.
        host_blocks = [self._block_of.pop(key) for key in keys]
        blocks = allocate(len(keys))
        for block, host_block in zip(blocks, host_blocks, strict=True):
            self._copies.append(BlockCopy(block, host_block, to_host=False))
        self._free += host_blocks
        return blocks

    def take_copies(self) -> list[BlockCopy]:
        copies = self._copies
        self._copies = []
        return copies
