"""The router's guess at which prompts a replica has in its prefix cache.

Replicas don't report their caches. The router remembers what it has sent to each, and forgets as an
LRU cache of that size would. A wrong guess costs time, and never changes an answer.
"""

from bisect import bisect_left
from collections import OrderedDict

CHUNK_TOKENS = 32
_MAX_CHUNKS = 1 << 16  # for each index, which then takes about 10 MB


def hash_chunks(token_ids: list[int], salt: bytes) -> list[int]:
    """Hash each whole chunk of a prompt, together with everything before it."""
    last = hash(salt)
    chunks = zip(*[iter(token_ids)] * CHUNK_TOKENS, strict=False)
    return [last := hash((last, chunk)) for chunk in chunks]


class PrefixIndex:
    def __init__(self, cache_tokens: int) -> None:
        self._capacity = min(cache_tokens // CHUNK_TOKENS, _MAX_CHUNKS)
        self._chunks = OrderedDict[int, None]()  # least recently used first

    def add(self, chunks: list[int]) -> None:
        # In reverse, so that a prompt is forgotten from its end, and `match` can bisect.
        for chunk in reversed(chunks):
            self._chunks[chunk] = None
            self._chunks.move_to_end(chunk)
        while len(self._chunks) > self._capacity:
            self._chunks.popitem(last=False)

    def match(self, chunks: list[int]) -> int:
        """Count the prompt's leading tokens that are probably cached."""
        if not chunks or chunks[0] not in self._chunks:
            return 0
        return CHUNK_TOKENS * bisect_left(chunks, True, key=lambda each: each not in self._chunks)
