"""Decides how many drafts each request gets."""

from typing import NamedTuple


class Drafting(NamedTuple):
    """All that the scheduler knows of a drafter."""

    max_drafts: int = 0
    extra_rows: int = 0
