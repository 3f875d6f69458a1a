"""Describes the caches that a model needs. Workers choose them, and the core allocates the blocks.

As in vLLM, attention layers are divided into KV cache *groups* of about equal size, so that one
pool of blocks serves them all. Every `block_size` tokens of a request are a *logical block*, which
has one block in each group: `table[logical * groups + group]`, with the full groups first.

Recurrent layers keep a *state* instead, whose size doesn't depend on the number of tokens. States
are the blocks of a second pool.

An encoder has no groups. It keeps nothing between steps, so each input must fit in one step.
"""

from msgspec import Struct

NO_BLOCK = -1  # in a block table, a block that left the window; as a state, the initial state


class CacheGroups(Struct, frozen=True):
    full: int = 1  # groups that keep every token
    windowed: int = 0  # groups that free blocks once they leave the sliding window
    window_blocks: int = 0  # logical blocks that a windowed group keeps before the current one
    blocks_in_flight: int = 0  # the most logical blocks that steps in flight can add to a request
    num_states: int = 0

    @property
    def count(self) -> int:
        return self.full + self.windowed

    @property
    def keeps_tokens(self) -> bool:
        """Whether a prompt can be computed in chunks, or resumed from the prefix cache."""
        return self.count > 0

    def count_logical(self, blocks: int) -> int:
        return blocks // self.count if self.count else 0

    def window_start(self, logical: int) -> int:
        """The first logical block that windowed layers read in order to compute this one."""
        return max(logical - self.window_blocks, 0) if self.windowed else 0

    def peak_blocks(self, logical_blocks: int) -> int:
        """The most blocks that a request holds at once while it grows to this length."""
        widest = self.window_blocks + 1 + self.blocks_in_flight
        return self.full * logical_blocks + self.windowed * min(logical_blocks, widest)

    def max_running(self, max_num_seqs: int, steps_in_flight: int) -> int:
        """The number of requests that can run at once.

        Each needs one recurrent state, plus one for each step in flight. A quarter of the states is
        left for the prefix cache and for paused requests.
        """
        if not self.num_states:
            return max_num_seqs
        return max(min(max_num_seqs, self.num_states * 3 // 4 // (1 + steps_in_flight)), 1)
