"""Chooses how work is cut into Triton programs.

Tiles must fit the shared memory of every supported GPU, which `make gpu-compile` checks. With
`batch_invariant` their shapes also don't depend on the batch, so that each sum has one order.
"""

from typing import NamedTuple

from triton import cdiv, next_power_of_2

# The two heights of a tile: rows in a matrix multiplication, or queries in attention.
FEW_ROWS = 16
MANY_ROWS = 64
MOST_SPLITS = 32
# More would speed up one long decode, and slow down prompts, whose splits go through memory too.
_INVARIANT_SPLITS = 4
_WIDEST_FOR_MANY_QUERIES = 512  # bytes in a head
_KEY_BYTES = 16 << 10  # in a tile of attention, which holds as many bytes of values


class Tiles(NamedTuple):
    """Makes the choices that depend on the batch."""

    is_invariant: bool
    programs_to_fill: int  # so many keep the whole GPU busy
    widest_head_bytes: int

    def rows(self, all_rows: int, matrices: int = 1) -> int:
        """Return the rows per tile of a multiplication whose rows are spread over `matrices`."""
        are_few = all_rows <= FEW_ROWS * matrices and not self.is_invariant
        return FEW_ROWS if are_few else MANY_ROWS

    def queries(self, all_queries: int, requests: int) -> int:
        """Return the queries per tile of attention. `all_queries` counts those of one KV head."""
        are_wide = self.widest_head_bytes > _WIDEST_FOR_MANY_QUERIES
        return FEW_ROWS if are_wide else self.rows(all_queries, requests)

    def splits(self, programs: int) -> int:
        """Return the number of KV splits for each sequence.

        The context's length plays no part, so CUDA graphs stay valid.
        """
        if self.is_invariant:
            return _INVARIANT_SPLITS
        return int(min(cdiv(self.programs_to_fill, programs), MOST_SPLITS))


def padded_head(dim: int) -> int:
    """Round a head's size up to what `tl.dot` takes: a power of two, from 16 on."""
    return int(max(next_power_of_2(dim), 16))


def context_tokens(dim: int, value_bytes: int) -> int:
    """Return the number of cached tokens in a tile of attention."""
    return max(min(64, _KEY_BYTES // (padded_head(dim) * value_bytes)), 16)
