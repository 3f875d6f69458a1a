"""Collective operations among tensor-parallel ranks."""

from typing import Any


class Communicator:
    """The communicator of a single rank, which needs no torch. `distributed.py` has the other."""

    rank = 0
    size = 1

    def all_reduce(self, rows: Any) -> None:
        """Replace a tensor or an array, on every rank, by the sum of all ranks'."""

    def all_gather_columns(self, rows: Any, widths: list[int]) -> Any:
        """Concatenate all ranks' columns. `widths` has each rank's number of columns."""
        return rows

    def broadcast(self, value: int) -> int:
        """Return rank 0's value. This takes microseconds, and involves no device."""
        return value

    def minimum(self, value: int) -> int:
        return value

    def maximum(self, value: int) -> int:
        return -self.minimum(-value)
