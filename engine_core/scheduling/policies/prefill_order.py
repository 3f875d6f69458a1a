"""Decides which of one priority's admitted prompts a step works on.

Half of the step goes to the prompts with the least left to do, so that a chat doesn't wait for a
long document. The rest goes by turn, so that the document doesn't starve.
"""

from itertools import count

from camshaft.engine_core.request import Lease

_turns = count(1)


def take_turn(prefills: list[Lease]) -> list[Lease]:
    """Order prompts for one step: tenants in rotation, then their users, then by arrival."""

    def turn_key(lease: Lease) -> tuple[int, int, int]:
        user = lease.request.share
        return user.parent.last_turn, user.last_turn, lease.request.arrival

    ordered = sorted(prefills, key=turn_key)
    first = ordered[0].request.share
    first.last_turn = first.parent.last_turn = next(_turns)
    return ordered


def shortest_first(in_turn: list[Lease]) -> list[Lease]:
    """The order for the short prompts' half. Empty if the first in turn is the shortest anyway."""
    by_length = sorted(in_turn, key=Lease.wanted_tokens)  # stable, so equal prompts stay in order
    return [] if by_length[0] is in_turn[0] else by_length
