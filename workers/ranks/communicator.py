"""The workers that share a model. This base class is the group of one, which needs no torch."""

from typing import Any


class Communicator:
    rank, size = 0, 1

    def all_reduce(self, rows: Any) -> None:
        """Replace a tensor or an array, on every rank, by the sum of all ranks'."""

    def all_gather_columns(self, rows: Any, widths: list[int]) -> Any:
        """All ranks' rows side by side. `widths` has each rank's number of columns."""
        return rows

    def broadcast(self, value: int) -> int:
        """Rank 0's value. It takes microseconds, and involves no device."""
        return value

    def minimum(self, value: int) -> int:
        return value
