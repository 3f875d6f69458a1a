"""A pool of blocks, and the prefix cache's index of them.

A block is *held* by one or more requests, or it is free. A free block is either empty or *cached*:
it still has its key, so a request with the same prefix can take it back, until it is reclaimed.
While other models need the memory, some blocks are *retired*, and don't count as part of the pool.
"""

from collections.abc import Iterable

from camshaft.config import EngineConfig
from camshaft.engine_core.cache.free_blocks import FreeCachedBlocks
from camshaft.engine_core.cache.host_tier import HostTier
from camshaft.protocol.cache_groups import NO_BLOCK


class BlockPool:
    """Allocates reference-counted blocks. Methods that take a block table skip `NO_BLOCK`."""

    def __init__(self, config: EngineConfig, num_blocks: int, num_host_blocks: int = 0) -> None:
        self.host = HostTier(num_host_blocks)
        self.num_blocks = self.num_free = num_blocks
        self.ref_counts = [0] * num_blocks
        # A stack, low numbers on top: workers commit memory only for blocks that get used.
        self._empty = list(range(num_blocks - 1, -1, -1))
        self.free_cached = FreeCachedBlocks(config, num_blocks)
        self._block_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}
        self._to_save_on_host: set[int] = set()
        self._retired: list[int] = []  # a stack, like `_empty`
        self._last_used = NO_BLOCK  # no block above this one has ever been allocated

    def free_for(self, priority: int, total_blocks: int = 0) -> int:
        """The number of free blocks that a request of this priority may take.

        That leaves out protected blocks, unless a request of `total_blocks` could never fit beside
        them. It would then block the queue while the machine stood idle.
        """
        protected = self.free_cached.count_protected_from(priority)
        return self.num_free - (protected if total_blocks + protected <= self.num_blocks else 0)

    def allocate(self, count: int, saves_to_host: bool = True) -> list[int]:
        self.num_free -= count
        blocks = [
            self._empty.pop() if self._empty else self._reclaim_cached_block(saves_to_host)
            for _ in range(count)
        ]
        for block in blocks:
            self.ref_counts[block] = 1
            self._last_used = max(self._last_used, block)
        return blocks

    def resize(self, num_blocks: int) -> list[int]:
        """Retire free blocks, or bring some back. Returns those newly retired that hold memory."""
        surplus = self.num_blocks - num_blocks
        assert -len(self._retired) <= surplus <= self.num_free
        retired = []
        if surplus > 0:
            retired = self._empty[:surplus]
            del self._empty[:surplus]
            retired += [self._reclaim_cached_block(False) for _ in range(surplus - len(retired))]
            self._retired += retired
        elif surplus < 0:
            self._empty[:0] = self._retired[surplus:]
            del self._retired[surplus:]
        self.num_blocks = num_blocks
        self.num_free -= surplus
        self.free_cached.resize(num_blocks)
        return [block for block in retired if block <= self._last_used]

    def release(self, blocks: list[int], priority: int | None) -> None:
        """Drop one reference to each block.

        `priority` is the holder's. None means that nobody is likely to want the blocks again, so
        they are reclaimed first.
        """
        # The last block is reclaimed first, since it is useless without those before it.
        for block in _skip_missing(reversed(blocks)):
            self.ref_counts[block] -= 1
            if block in self._key_of and priority is not None:
                self.free_cached.note_user(block, priority)
            if self.ref_counts[block] == 0:
                self.num_free += 1
                if block in self._key_of:
                    self.free_cached.add(block, is_wanted=priority is not None)
                else:
                    self._empty.append(block)

    def find(self, key: bytes) -> int:
        return self._block_of.get(key, NO_BLOCK)

    def index(self, key: bytes, block: int) -> None:
        """Add a block to the prefix cache, once a worker has reported it written.

        A block that is only planned may never be written, since its step can be interrupted.
        """
        if key not in self._block_of and block != NO_BLOCK:
            self._block_of[key] = block
            self._key_of[block] = key

    def discard(self, key: bytes) -> None:
        """Empty a cached block, unless it is held."""
        if (block := self.find(key)) != NO_BLOCK and self.ref_counts[block] == 0:
            self.free_cached.forget(block)
            del self._block_of[key], self._key_of[block]
            self._empty.append(block)

    def keep_if_reclaimed(self, blocks: list[int]) -> None:
        """Have these blocks copied to the host tier before they are reused.

        Only an evicted request's blocks get this. Copying every cached block would slow each step.
        """
        self._to_save_on_host.update(block for block in blocks if block in self._key_of)

    def count_free(self, blocks: list[int]) -> int:
        return sum(self.ref_counts[block] == 0 for block in _skip_missing(blocks))

    def share(self, blocks: list[int]) -> None:
        """Take one more reference to each block of a prefix cache hit."""
        for block in _skip_missing(blocks):
            if self.ref_counts[block] == 0:
                self.free_cached.remove(block)
                self._to_save_on_host.discard(block)
                self.num_free -= 1
            self.ref_counts[block] += 1

    def _reclaim_cached_block(self, saves_to_host: bool) -> int:
        block = self.free_cached.pop()
        del self._block_of[key := self._key_of.pop(block)]
        if block in self._to_save_on_host:
            self._to_save_on_host.remove(block)
            if saves_to_host:
                self.host.save(key, block)
        return block


def _skip_missing(blocks: Iterable[int]) -> list[int]:
    return [block for block in blocks if block != NO_BLOCK]
