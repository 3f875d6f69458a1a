"""The pool of KV blocks, and the prefix cache.

A block is *held* by one or more requests, or it is free. A free block is either empty or *cached*:
it still has its hash, so a request with the same prefix can take it back, until it is reclaimed.
"""

from array import array
from hashlib import sha256

from camshaft.config import EngineConfig
from camshaft.engine_core.cache.free_blocks import FreeCachedBlocks
from camshaft.engine_core.cache.host_tier import HostTier
from camshaft.engine_core.request import Lease, Request


class BlockPool:
    def __init__(self, config: EngineConfig, num_blocks: int, host: HostTier) -> None:
        self.host = host
        self.num_blocks, self.block_size = num_blocks, config.block_size
        self.num_free = num_blocks
        self.caches_prefixes = config.enable_prefix_caching
        self.holders = [0] * num_blocks  # each block's reference count
        # A stack, low numbers on top: workers commit memory only for blocks that get used.
        self._empty = list(range(num_blocks - 1, -1, -1))
        self.free_cached = FreeCachedBlocks(
            num_blocks, config.bulk_priority, config.prefix_protection_seconds
        )
        self._block_of: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}
        self._to_save_on_host: set[int] = set()

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.block_size)

    def free_for(self, priority: int, total_blocks: int = 0) -> int:
        """The free blocks that a request may take: those that aren't protected from its priority.

        A request of `total_blocks` that could never fit beside the protected ones may take any.
        Otherwise it would block the queue while the machine stood idle.
        """
        protected = self.free_cached.count_protected_from(priority)
        return self.num_free - (protected if total_blocks + protected <= self.num_blocks else 0)

    def allocate(self, count: int) -> list[int]:
        self.num_free -= count
        blocks = [
            self._empty.pop() if self._empty else self._reclaim_cached_block() for _ in range(count)
        ]
        for block in blocks:
            self.holders[block] = 1
        return blocks

    def release(self, blocks: list[int], priority: int) -> None:
        # Last block first, so that it is reclaimed first: a block is useless without those before
        # it.
        for block in reversed(blocks):
            self.holders[block] -= 1
            if block in self._hash_of:
                self.free_cached.note_user(block, priority)
            if self.holders[block] == 0:
                self.num_free += 1
                if block in self._hash_of:
                    self.free_cached.add(block)
                else:
                    self._empty.append(block)

    def find_prefix(self, request: Request, first: int = 0) -> list[int]:
        """The cached blocks that hold the start of this request, from index `first` on."""
        found: list[int] = []
        for index in range(
            first, request.reusable_tokens // self.block_size if self._block_of else 0
        ):
            block = self._block_of.get(self.block_hash(request, index))
            if block is None:
                break
            found.append(block)
        return found

    def count_on_host(self, request: Request, first: int) -> int:
        """How many of the request's blocks, from index `first` on, the host tier holds."""
        index, most = first, request.reusable_tokens // self.block_size
        while (
            self.caches_prefixes and index < most and self.block_hash(request, index) in self.host
        ):
            index += 1
        return index - first

    def restore(self, request: Request, first: int, count: int) -> list[int]:
        """Allocate blocks, and have the workers fill them from the host tier."""
        places = self.host.claim(request.block_hashes[first : first + count])
        blocks = self.allocate(count)
        for place, block in zip(places, blocks, strict=True):
            self.host.load(place, block)
        return blocks

    def keep_if_reclaimed(self, blocks: list[int]) -> None:
        """Have these blocks copied to the host tier before they are reused.

        This is only for an evicted request's blocks. Copying every cached block would slow each
        step.
        """
        self._to_save_on_host.update(block for block in blocks if block in self._hash_of)

    def count_free(self, blocks: list[int]) -> int:
        return sum(self.holders[block] == 0 for block in blocks)

    def share(self, blocks: list[int]) -> None:
        """Take one more reference to each block of a prefix cache hit."""
        for block in blocks:
            if self.holders[block] == 0:
                self.free_cached.remove(block)
                self._to_save_on_host.discard(block)
                self.num_free -= 1
            self.holders[block] += 1

    def index_confirmed(self, lease: Lease) -> None:
        """Add the lease's full blocks to the prefix cache, once a worker has reported them written.

        A block that is only planned may never be written, since its step can be interrupted.
        """
        request = lease.request
        full = min(lease.confirmed, len(request.tokens)) // self.block_size
        for index in range(lease.blocks_indexed, full if self.caches_prefixes else 0):
            block, digest = lease.blocks[index], self.block_hash(request, index)
            if digest not in self._block_of:
                self._block_of[digest], self._hash_of[block] = block, digest
        lease.blocks_indexed = full

    def block_hash(self, request: Request, index: int) -> bytes:
        """A block's hash includes the previous block's, so it identifies the whole prefix.

        It is cryptographic, so that nobody can craft a prompt that collides with another's.
        """
        hashes, size = request.block_hashes, self.block_size
        while len(hashes) <= index:
            tokens = array("i", request.tokens[len(hashes) * size : (len(hashes) + 1) * size])
            parent = hashes[-1] if hashes else request.cache_salt
            hashes.append(sha256(parent + tokens.tobytes()).digest())
        return hashes[index]

    def _reclaim_cached_block(self) -> int:
        block = self.free_cached.pop()
        del self._block_of[digest := self._hash_of.pop(block)]
        if block in self._to_save_on_host:
            self._to_save_on_host.remove(block)
            self.host.save(digest, block)
        return block
