"""Messages between the engine core and the workers' disk threads.

They have rings of their own, because workers read steps only between forward passes. Every rank
answers, since each keeps its own share of a block.
"""

from msgspec import Struct

# A block's key is the hash of its logical block, and two bytes for its group. On the disk, a
# snapshot's key has this in place of the group.
STATE_SUFFIX = b"\xff\xff"
KEY_BYTES = 34


class Transfer(Struct):
    """An order to write blocks and snapshots to the disk, or to read them into the cache."""

    id: int
    is_write: bool
    keys: list[bytes]
    blocks: list[int]  # for each key, its block or its state


class Transferred(Struct):
    """One rank's answer. Its first comes unasked, as if it had written all that it found."""

    done: list[bytes]
    lost: list[bytes]  # keys that have left the disk since the last answer
    cpu_seconds: float = 0.0
