"""How work is cut into Triton programs.

Shapes must fit the shared memory of every supported GPU, which `make gpu-compile` checks. With
`batch_invariant` they also don't depend on the batch, so that each sum has one order.
"""

from triton import cdiv, next_power_of_2

FEW_ROWS, MANY_ROWS = 16, 64  # in a tile of a product, or queries in a tile of attention
MOST_SPLITS = 32
# More would speed up one long decode, and slow down prompts, whose splits go through memory too.
_INVARIANT_SPLITS = 4
_WIDEST_FOR_MANY_QUERIES = 512  # bytes in a head
_KEY_BYTES = 16 << 10  # in a tile, and as many of values


class Tiles:
    def __init__(self, is_invariant: bool, programs_to_fill: int, widest_head_bytes: int) -> None:
        self._is_invariant, self._programs_to_fill = is_invariant, programs_to_fill
        self._has_wide_heads = widest_head_bytes > _WIDEST_FOR_MANY_QUERIES

    def rows(self, all_rows: int, matrices: int = 1) -> int:
        """In a tile of a product, for rows that are spread over this many matrices."""
        are_few = all_rows <= FEW_ROWS * matrices and not self._is_invariant
        return FEW_ROWS if are_few else MANY_ROWS

    def queries(self, all_queries: int, requests: int) -> int:
        """In a tile of attention, of those that share one KV head."""
        return FEW_ROWS if self._has_wide_heads else self.rows(all_queries, requests)

    def splits(self, programs: int) -> int:
        """Of each context. Lengths play no part, so a captured graph suits any."""
        if self._is_invariant:
            return _INVARIANT_SPLITS
        return int(min(cdiv(self._programs_to_fill, programs), MOST_SPLITS))


def padded_head(dim: int) -> int:
    return int(max(next_power_of_2(dim), 16))


def context_tokens(dim: int, value_bytes: int) -> int:
    """In a tile of attention."""
    return max(min(64, _KEY_BYTES // (padded_head(dim) * value_bytes)), 16)
