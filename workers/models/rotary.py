"""Rotary position embeddings."""

import math

import numpy as np
from numpy.typing import NDArray

from camshaft.protocol.model_config import RotaryConfig
from camshaft.workers.backends.interface import Ops, Rows

Angles = dict[tuple[RotaryConfig | None, int], Rows]  # a step's, by options and head size


class Rotary:
    """Computes a step's angles, once for all layers with the same options and head size."""

    def __init__(self, ops: Ops) -> None:
        self._ops = ops
        kinds = dict.fromkeys((each.rotary, each.head_dim) for each in ops.shape.attention_layers)
        self._parameters = {
            (rotary, dim): (
                ops.load_parameter(rotary_frequencies(rotary, dim)),
                rotary.attention_factor or 1.0,
                ops.load_parameter(np.array(rotary.axes)) if rotary.axes else None,
            )
            for rotary, dim in kinds
            if rotary
        }

    def angles(self) -> Angles:
        return {kind: self._ops.rotary_angles(*its) for kind, its in self._parameters.items()}


def rotary_frequencies(config: RotaryConfig, head_dim: int) -> NDArray[np.float32]:
    """One frequency for each pair of dimensions that rotates, which may be only part of a head."""
    if config.rope_type == "proportional":  # the whole head's frequencies, with the low ones at 0
        frequencies = _plain_frequencies(config, head_dim) / np.float32(config.factor)
        frequencies[int(config.partial_rotary_factor * head_dim // 2) :] = 0
        return frequencies
    if config.rope_type == "axial":
        return np.tile(_plain_frequencies(config, head_dim // 2), 2)
    head_dim = int(head_dim * config.partial_rotary_factor)
    frequencies = _plain_frequencies(config, head_dim)
    if config.rope_type == "default":
        return frequencies
    # Frequencies that turn many times in the original context are kept, and low ones are scaled.
    kept = np.zeros_like(frequencies)
    if config.rope_type == "llama3":
        turns = config.original_max_position_embeddings * frequencies / (2 * np.pi)
        band = config.high_freq_factor - config.low_freq_factor
        kept = np.clip((turns - config.low_freq_factor) / band, 0, 1)
    elif config.rope_type == "yarn":
        first, last = _yarn_band(config, head_dim)
        kept = 1 - np.clip((np.arange(len(kept), dtype=np.float32) - first) / (last - first), 0, 1)
    return np.asarray(kept * frequencies + (1 - kept) * frequencies / config.factor, np.float32)


def _plain_frequencies(config: RotaryConfig, head_dim: int) -> NDArray[np.float32]:
    # Rounded to float32 at each stage, as in training: an angle multiplies any difference.
    exponents = np.arange(0, head_dim, 2, dtype=np.float32) / np.float32(head_dim)
    periods = (config.rope_theta ** exponents.astype(np.float64)).astype(np.float32)
    divisors = np.asarray(config.frequency_divisors or 1, np.float32)
    return np.asarray(1 / periods / divisors, np.float32)


def _yarn_band(config: RotaryConfig, head_dim: int) -> tuple[float, float]:
    def index_that_turns(times: float) -> float:
        period = config.original_max_position_embeddings / (2 * math.pi * times)
        return head_dim / 2 * math.log(period, config.rope_theta)

    first = index_that_turns(config.beta_fast)
    last = index_that_turns(config.beta_slow)
    if config.truncate:
        first = math.floor(first)
        last = math.ceil(last)
    first = max(first, 0)
    last = min(last, head_dim - 1)
    return first, last + 0.001 if first == last else last  # the caller divides by the difference
