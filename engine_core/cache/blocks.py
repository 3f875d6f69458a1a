"""KV block numbers: who holds them, and which can be found again by their contents."""

import heapq
from array import array
from collections import OrderedDict
from hashlib import sha256

from camshaft.engine_core.cache.host_tier import HostTier
from camshaft.engine_core.request import Lease, Request


class BlockPool:
    def __init__(
        self, num_blocks: int, block_size: int, prefix_caching: bool, host: HostTier
    ) -> None:
        self.host = host
        self.num_blocks, self.block_size = num_blocks, block_size
        self.num_free = num_blocks
        self._prefix_caching = prefix_caching
        self.holders = [0] * num_blocks
        # A stack, low numbers on top: workers commit memory only for blocks that get used.
        self._blank = list(range(num_blocks - 1, -1, -1))
        self._idle = _IdleBlocks()
        self._block_of: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}
        self._worth_saving: set[int] = set()

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.block_size)

    def allocate(self, count: int) -> list[int]:
        self.num_free -= count
        blocks = [self._blank.pop() if self._blank else self._forget_one() for _ in range(count)]
        for block in blocks:
            self.holders[block] = 1
        return blocks

    def release(self, blocks: list[int], priority: int) -> None:
        for block in reversed(blocks):  # so that a prefix outlives what follows it
            self.holders[block] -= 1
            if block in self._hash_of:
                self._idle.note_user(block, priority)
            if self.holders[block] == 0:
                self.num_free += 1
                if block in self._hash_of:
                    self._idle.add(block)
                else:
                    self._blank.append(block)

    def find_prefix(self, request: Request) -> list[int]:
        """The blocks that already hold the start of this request."""
        found: list[int] = []
        for index in range(request.reusable_tokens // self.block_size if self._block_of else 0):
            block = self._block_of.get(self._hash(request, index))
            if block is None:
                break
            found.append(block)
        return found

    def count_on_host(self, request: Request, first: int) -> int:
        """How many of the request's blocks, from index `first` on, the host tier holds."""
        index, most = first, request.reusable_tokens // self.block_size
        while self._prefix_caching and index < most and self._hash(request, index) in self.host:
            index += 1
        return index - first

    def restore(self, request: Request, first: int, count: int) -> list[int]:
        places = self.host.claim(request.block_hashes[first : first + count])
        blocks = self.allocate(count)
        for place, block in zip(places, blocks, strict=True):
            self.host.load(place, block)
        return blocks

    def keep_if_reclaimed(self, blocks: list[int]) -> None:
        """Only an evicted request's blocks go to the host. Saving all would slow every step."""
        self._worth_saving.update(block for block in blocks if block in self._hash_of)

    def count_free(self, blocks: list[int]) -> int:
        return sum(self.holders[block] == 0 for block in blocks)

    def share(self, blocks: list[int]) -> None:
        for block in blocks:
            if self.holders[block] == 0:
                self._idle.remove(block)
                self._worth_saving.discard(block)
                self.num_free -= 1
            self.holders[block] += 1

    def index_confirmed(self, lease: Lease) -> None:
        """Make full blocks findable. Only confirmed ones: a planned write may never happen."""
        request = lease.request
        full = min(lease.confirmed, len(request.tokens)) // self.block_size
        for index in range(lease.blocks_indexed, full if self._prefix_caching else 0):
            block, digest = lease.blocks[index], self._hash(request, index)
            if digest not in self._block_of:
                self._block_of[digest], self._hash_of[block] = block, digest
        lease.blocks_indexed = full

    def _hash(self, request: Request, index: int) -> bytes:
        """Chained, so it names the whole prefix; cryptographic, so no prompt can forge another."""
        hashes, size = request.block_hashes, self.block_size
        while len(hashes) <= index:
            tokens = array("i", request.tokens[len(hashes) * size : (len(hashes) + 1) * size])
            hashes.append(sha256((hashes[-1] if hashes else b"") + tokens.tobytes()).digest())
        return hashes[index]

    def _forget_one(self) -> int:
        block = self._idle.pop()
        del self._block_of[digest := self._hash_of.pop(block)]
        if block in self._worth_saving:
            self._worth_saving.remove(block)
            self.host.save(digest, block)
        return block


class _IdleBlocks:
    """Blocks that are free but indexed. Those of less urgent requests go first, then the oldest."""

    def __init__(self) -> None:
        self._priority_of: dict[int, int] = {}  # the most urgent of all that have used it
        self._by_priority: dict[int, OrderedDict[int, None]] = {}
        self._negated_priorities: list[int] = []  # a heap of the keys above

    def note_user(self, block: int, priority: int) -> None:
        self._priority_of[block] = min(priority, self._priority_of.get(block, priority))

    def add(self, block: int) -> None:
        priority = self._priority_of[block]
        if priority not in self._by_priority:
            if len(self._by_priority) > 2 * len(self._priority_of):  # most of them are empty
                self._by_priority = {key: its for key, its in self._by_priority.items() if its}
                self._negated_priorities = sorted(-key for key in self._by_priority)
            self._by_priority[priority] = OrderedDict()
            heapq.heappush(self._negated_priorities, -priority)
        self._by_priority[priority][block] = None

    def remove(self, block: int) -> None:
        del self._by_priority[self._priority_of[block]][block]

    def pop(self) -> int:
        while not (blocks := self._by_priority[-self._negated_priorities[0]]):
            del self._by_priority[-heapq.heappop(self._negated_priorities)]
        block, _ = blocks.popitem(last=False)
        del self._priority_of[block]
        return block
