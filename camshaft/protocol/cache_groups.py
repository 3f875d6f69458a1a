"""The kinds of cache that a model needs. Workers choose them, and the core hands out the blocks.

Attention layers are dealt into *groups* of about one size, as in vLLM, so that a single pool of
blocks serves them all. Each `block_size` tokens of a request are one *entry* of its block table,
and an entry has a block for every group: `table[entry * groups + group]`, full groups first.

Recurrent layers keep a *state* instead, whose size doesn't depend on the number of tokens. States
are blocks of a second pool.

An encoder has no group at all. It keeps nothing between steps, so each input must fit in one.
"""

from msgspec import Struct

NO_BLOCK = -1  # in a table: behind the window. As a state: the one before the first token


class CacheGroups(Struct, frozen=True):
    full: int = 1  # groups that keep every token
    windowed: int = 0  # groups that give back the blocks behind their window
    window_blocks: int = 0  # the entries that those keep, before the one being written
    blocks_in_flight: int = 0  # the most entries of one request that the steps in flight can add
    num_states: int = 0

    @property
    def count(self) -> int:
        return self.full + self.windowed

    @property
    def keeps_tokens(self) -> bool:
        """Whether a prompt can be computed in chunks, or resumed from the prefix cache."""
        return self.count > 0

    def entries_in(self, blocks: int) -> int:
        return blocks // self.count if self.count else 0

    def window_start(self, entry: int) -> int:
        """The first entry that windowed layers need in order to compute this one."""
        return max(entry - self.window_blocks, 0) if self.windowed else 0

    def most_blocks(self, entries: int) -> int:
        """The most that a request holds at once, on its way to this many entries."""
        widest = self.window_blocks + 1 + self.blocks_in_flight
        return self.full * entries + self.windowed * min(entries, widest)

    def most_running(self, max_num_seqs: int, steps_in_flight: int) -> int:
        """A running request holds a state, and one more for each step in flight.

        A quarter of the states is left for the prefix cache and for paused requests.
        """
        if not self.num_states:
            return max_num_seqs
        return max(min(max_num_seqs, self.num_states * 3 // 4 // (1 + steps_in_flight)), 1)
