"""KV block numbers: who holds them, and which can be found again by their contents."""

from array import array
from collections import OrderedDict
from hashlib import sha256

from camshaft.engine_core.request import Lease, Request


class BlockPool:
    def __init__(self, num_blocks: int, block_size: int, prefix_caching: bool) -> None:
        self.num_blocks, self.block_size = num_blocks, block_size
        self.num_free = num_blocks
        self._prefix_caching = prefix_caching
        self._holders = [0] * num_blocks
        # A stack, low numbers on top: workers commit memory only for blocks that get used.
        self._blank = list(range(num_blocks - 1, -1, -1))
        self._idle: OrderedDict[int, None] = OrderedDict()  # free but indexed, oldest first
        self._block_of: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.block_size)

    def allocate(self, count: int) -> list[int]:
        self.num_free -= count
        blocks = [self._blank.pop() if self._blank else self._forget_oldest() for _ in range(count)]
        for block in blocks:
            self._holders[block] = 1
        return blocks

    def release(self, blocks: list[int]) -> None:
        for block in reversed(blocks):  # so that a prefix outlives what follows it
            self._holders[block] -= 1
            if self._holders[block] == 0:
                self.num_free += 1
                if block in self._hash_of:
                    self._idle[block] = None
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

    def count_free(self, blocks: list[int]) -> int:
        return sum(self._holders[block] == 0 for block in blocks)

    def share(self, blocks: list[int]) -> None:
        for block in blocks:
            if self._holders[block] == 0:
                del self._idle[block]
                self.num_free -= 1
            self._holders[block] += 1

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

    def _forget_oldest(self) -> int:
        block, _ = self._idle.popitem(last=False)
        del self._block_of[self._hash_of.pop(block)]
        return block
