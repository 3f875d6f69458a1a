"""Chooses how work is cut into Triton programs.

Tiles must fit the shared memory and the registers of every supported GPU, which `make gpu-compile`
checks. With `batch_invariant` their shapes also don't depend on the batch, so that each sum has one
order.
"""

from typing import NamedTuple

from triton import cdiv, next_power_of_2

from camshaft.workers.backends.cuda.packing import RUN

# The two heights of a tile: rows in a matrix multiplication, or queries in attention.
FEW_ROWS = 16
MANY_ROWS = 64
_WIDEST_FOR_MANY_QUERIES = 256  # values in a head
_KEY_BYTES = 16 << 10  # in a tile of attention, which holds as many bytes of values
_FEWEST_RUNS_IN_A_SLICE = 4  # fewer wouldn't fill the pipeline of loads


class Tiles(NamedTuple):
    """Makes the choices that depend on the batch or the GPU."""

    is_invariant: bool
    programs_to_fill: int  # so many keep the whole GPU's memory busy

    def rows(self, all_rows: int, matrices: int = 1) -> int:
        """Return the rows per tile of a multiplication whose rows are spread over `matrices`."""
        are_few = all_rows <= FEW_ROWS * matrices and not self.is_invariant
        return FEW_ROWS if are_few else MANY_ROWS

    def slices(self, rows: int, column_tiles: int, inputs: int) -> int:
        """Return the number of equal parts in which a multiplication sums its inputs.

        With few rows, each part gets a program of its own, or they would be too few to fill the
        GPU. With `batch_invariant` many rows are summed in the same parts, by one program.
        """
        if rows > MANY_ROWS and not self.is_invariant:
            return 1
        runs = cdiv(inputs, RUN)
        most = min(cdiv(self.programs_to_fill, column_tiles), runs // _FEWEST_RUNS_IN_A_SLICE)
        return max((count for count in range(1, most + 1) if runs % count == 0), default=1)


def padded_head(dim: int) -> int:
    """Round a head's size up to what `tl.dot` takes: a power of two, from 16 on."""
    return int(max(next_power_of_2(dim), 16))


def most_queries(dim: int, value_bytes: int) -> int:
    """Return the number of queries in a full tile of attention."""
    is_wide = padded_head(dim) > _WIDEST_FOR_MANY_QUERIES or value_bytes > 2
    return FEW_ROWS if is_wide else MANY_ROWS


def context_tokens(dim: int, value_bytes: int) -> int:
    """Return the number of cached tokens in a tile of attention."""
    return max(min(64, _KEY_BYTES // (padded_head(dim) * value_bytes)), 16)
