"""Sampling noise: a pure function of (seed, position, token), shared by all back ends.

Sampling is a race. Each token draws the time `-log(1 - u)` for a uniform u, and the token with the
greatest probability divided by time wins, which happens with exactly its probability. There is no
generator state, so no schedule, draft or restart can change a draw.
"""

from typing import Any

_LOW_32 = 0xFFFFFFFF


def random_bits(seed: Any, position: Any, token: Any) -> Any:
    """Return 32 random bits, from which u = (bits + 0.5) / 2**32.

    It uses only operators, on values that fit in an int64, so that it runs on tensors and numba can
    compile it.
    """

    def absorb(state: Any, word: Any) -> Any:
        # The multipliers are a low-bias pair from the Hash Prospector project.
        x = state ^ word
        x = ((x ^ (x >> 16)) * 0x21F0AAAD) & _LOW_32
        x = ((x ^ (x >> 15)) * 0x735A2D97) & _LOW_32
        return x ^ (x >> 15)

    low = seed & _LOW_32
    high = (seed >> 32) & _LOW_32
    first_key = absorb(absorb(absorb(0x243F6A88, low), high), position)
    second_key = absorb(absorb(absorb(0x13198A2E, position), high), low)
    return absorb(absorb(first_key, token), second_key)
