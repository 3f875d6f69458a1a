"""The frequencies of rotary position embeddings."""

import numpy as np
from numpy.typing import NDArray

from camshaft.model_config import RotaryConfig


def rotary_frequencies(config: RotaryConfig, head_dim: int) -> NDArray[np.float32]:
    # Rounded to float32 at each stage, as in training: an angle multiplies any difference.
    exponents = np.arange(0, head_dim, 2, dtype=np.float32) / np.float32(head_dim)
    periods = (config.rope_theta ** exponents.astype(np.float64)).astype(np.float32)
    frequencies = 1 / periods
    if config.rope_type == "linear":
        frequencies = frequencies / config.factor
    elif config.rope_type == "llama3":
        # Waves that turned many times in the original context stay; slow ones are stretched.
        turns = config.original_max_position_embeddings * frequencies / (2 * np.pi)
        band = config.high_freq_factor - config.low_freq_factor
        kept = np.clip((turns - config.low_freq_factor) / band, 0, 1)
        frequencies = kept * frequencies + (1 - kept) * frequencies / config.factor
    return np.asarray(frequencies, np.float32)
