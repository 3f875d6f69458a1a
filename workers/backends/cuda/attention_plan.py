"""Divides a step's attention among programs, by the length of each context.

A *query* is one head of one row. A *tile* holds queries of one request that share a KV head. A long
context is *split* among several programs, as in Flash-Decoding. Each *item* of work is one split of
one tile, for all KV heads. The splits of a row each write a *part*, and the parts are then merged.

The host knows every length, so it lists the items. A CUDA graph launches as many programs as any
step of its size could need, and the spare ones find nothing to do.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from triton import cdiv

from camshaft.workers.backends.batch import Batch
from camshaft.workers.backends.cuda.tiles import Tiles
from camshaft.workers.backends.cuda.transfers import Arrays

MOST_SPLITS = 64
_SHORTEST_SPLIT = 128  # tokens
# With `batch_invariant`, only the number of tokens that a row sees decides its splits. More would
# speed up one long decode, and slow down prompts, whose parts go through memory too.
_INVARIANT_LENGTHS = 256, 2048
_INVARIANT_SPLITS = 1, 4, 8


class AttentionPlanner(NamedTuple):
    """Plans for all layers of one shape."""

    tiles: Tiles
    queries_per_kv_head: int
    kv_heads: int
    window: int
    tile_queries: int

    def plan(self, batch: Batch) -> Arrays:
        """Return the items, longest first, and for each row its splits and its first part."""
        visible = np.minimum(batch.horizons + 1, self.window)
        starts = np.array(batch.request_starts)
        if self.tiles.is_invariant:
            splits = np.take(_INVARIANT_SPLITS, np.searchsorted(_INVARIANT_LENGTHS, visible))
            starts = np.union1d(starts, np.flatnonzero(np.diff(splits)) + 1)  # a tile has one count
        query_starts = starts * self.queries_per_kv_head
        tile_counts = -(-np.diff(query_starts) // self.tile_queries)
        if not self.tiles.is_invariant:
            lengths = visible[starts[1:] - 1]
            share = max(cdiv(int(tile_counts @ lengths), self._extra_items), _SHORTEST_SPLIT)
            splits = np.minimum(-(-lengths // share), MOST_SPLITS).repeat(np.diff(starts))

        request, nth_tile = _enumerate_counts(tile_counts)
        firsts = query_starts[request] + nth_tile * self.tile_queries
        ends = np.minimum(firsts + self.tile_queries, query_starts[request + 1])
        last_rows = (ends - 1) // self.queries_per_kv_head
        tile, nth_split = _enumerate_counts(splits[last_rows])
        order = np.argsort(-(visible // splits)[last_rows[tile]], kind="stable")
        parts = np.where(splits > 1, splits, 0)
        return {
            "items": np.stack([firsts[tile], ends[tile], nth_split], axis=1)[order].ravel(),
            "splits": splits,
            "first_parts": parts.cumsum() - parts,
            "split_rows": np.flatnonzero(parts),
        }

    def sizes(self, rows: int, requests: int) -> dict[str, int]:
        """Return the greatest length that each array of a plan can have."""
        spans = (
            min(rows, requests * len(_INVARIANT_SPLITS)) if self.tiles.is_invariant else requests
        )
        tiles = spans + (rows * self.queries_per_kv_head - spans) // self.tile_queries
        items = min(tiles + self._extra_items, tiles * MOST_SPLITS)
        return {
            "items": 3 * (tiles * max(_INVARIANT_SPLITS) if self.tiles.is_invariant else items),
            "splits": rows,
            "first_parts": rows,
            "split_rows": min(rows, self.most_parts(rows) // 2),
        }

    def most_parts(self, rows: int) -> int:
        if self.tiles.is_invariant:
            return rows * max(_INVARIANT_SPLITS)
        # A context that is split has at most twice as many splits as it has whole shares.
        rows_in_a_tile = cdiv(self.tile_queries, self.queries_per_kv_head)
        return int(min(2 * self._extra_items * rows_in_a_tile, rows * MOST_SPLITS))

    @property
    def _extra_items(self) -> int:
        """The number of equal shares of a step's work. No item is longer than one of them."""
        return int(cdiv(self.tiles.programs_to_fill, self.kv_heads))


def _enumerate_counts(counts: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    """For counts of [2, 1], return the owners [0, 0, 1], and the numbers within them, [0, 1, 0]."""
    owners = np.arange(len(counts)).repeat(counts)
    return owners, np.arange(len(owners)) - (counts.cumsum() - counts)[owners]
