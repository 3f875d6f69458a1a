"""Guesses where later requests will want to resume a prompt.

Full attention can resume after any block. Recurrent layers need a snapshot of their state at that
very place, and windowed layers the blocks just before it. Both are too large to keep everywhere,
so they are kept at a request's *resume points*, which count entries of its block table.
"""

from bisect import bisect_left
from collections.abc import Iterable

from camshaft.engine_core.cache.prefixes import Prefix
from camshaft.engine_core.request import Lease, Request


def mark_resume_points(
    request: Request, prefix: Prefix, running: Iterable[Lease], block_size: int
) -> None:
    """For a request that is being admitted."""
    # A chat's next turn differs a few tokens before the end, where the template opens a thought.
    request.resume_points.add(request.prompt_length // block_size - 1)
    # It has branched off an earlier prompt here, and so may the next one.
    request.resume_points.update([prefix.tokens // block_size, prefix.shared_entries])
    for lease in running:
        if lease.is_prefilling and (shared := _count_shared(request, lease.request, block_size)):
            request.resume_points.add(shared)
            lease.request.resume_points.add(shared)


def _count_shared(first: Request, second: Request, block_size: int) -> int:
    def differ(entry: int) -> bool:
        return first.block_hash(entry, block_size) != second.block_hash(entry, block_size)

    most = min(first.reusable_tokens, second.reusable_tokens) // block_size
    return bisect_left(range(most), True, key=differ) if most and not differ(0) else 0
