"""One recorded operation: a row of the table that `program` runs."""

import numpy as np

# These treat each row alone.
EMBED, EMBED_POSITIONS, ANGLES, NORMALIZE, ROUND, KEEP_ROWS, COPY, ADD, GATE, STORE_KV = range(10)
SCALE, MULTIPLY, MULTIPLY_BY_SIGMOID, ROUTE, SCATTER, COMBINE = range(10, 16)
EMBED_SEGMENTS, POOL_SUM, POOL_MAX = range(16, 19)
# These have tasks of their own kind, and from LINEAR on they multiply by a matrix.
GROUP_BY_EXPERT, ATTEND, DELTA_RULE = range(19, 22)
LINEAR, ADD_LINEAR, ACTIVATED_LINEAR, GATED_LINEAR, CAPPED_LINEAR = range(22, 27)
BFLOAT16, FLOAT16, FLOAT32, INT16_PAIRS, BFLOAT16_PAIRS, QUANTIZED = range(6)
PLAIN_ROWS = 6  # a table of embeddings in float32, which isn't in panels

# Memory is named by address. Strides and widths count 4-byte words.
OPERATION = np.dtype(
    [
        ("kind", np.int64),
        ("only_output_rows", np.int64),
        ("rows_for_token", np.int64),  # 1, or the experts that each token has chosen
        ("max_rows", np.int64),
        ("source", np.int64),
        ("source_stride", np.int64),
        ("source_width", np.int64),
        ("target", np.int64),
        ("target_stride", np.int64),
        ("target_width", np.int64),
        ("weights", np.int64),
        ("weight_format", np.int64),
        ("panels", np.int64),
        ("plane_stride", np.int64),
        ("weight_scales", np.int64),  # the address of each output's scale, for int16 weights
        ("bias", np.int64),  # 0 for none
        ("epsilon", np.float64),
        (
            "scale",
            np.float64,
        ),  # a factor, a slope, the cap of logits, or the power of a mean's divisor
        ("cubic", np.float64),
        ("is_exact_gelu", np.int64),
        ("first_token", np.int64),  # this rank's part of the vocabulary
        ("end_token", np.int64),
        ("tile_rows", np.int64),
        # Quantized matrices
        ("blocks", np.int64),
        ("first_input", np.int64),  # the place of the source's first column in the blocks
        ("strip_bytes", np.int64),
        ("numbers_offset", np.int64),
        ("unpacked_strip_bytes", np.int64),
        ("quantize", np.int64),  # these five are `quantized.kernels.Kernels`
        ("multiply", np.int64),
        ("unpack", np.int64),
        ("multiply_unpacked", np.int64),
        ("read_output", np.int64),
        # Experts: see `experts.py`
        ("experts", np.int64),  # 0 for a plain matrix
        ("chosen", np.int64),
        ("normalizes", np.int64),  # the experts' weights, or attention's values
        ("routes", np.int64),
        ("routes_stride", np.int64),
        ("expert_groups", np.int64),
        # Attention
        ("rotating_pairs", np.int64),
        ("stores_kv", np.int64),
        ("query_split", np.int64),  # which of the step's ways of cutting queries into tasks
        ("window", np.int64),
        ("query_norm", np.int64),  # 0 for none
        ("key_norm", np.int64),
        ("cache", np.int64),  # this layer's part of the first page
        ("page_stride", np.int64),
        ("cache_format", np.int64),
        ("heads", np.int64),
        ("kv_heads", np.int64),
        ("head_dim", np.int64),
        ("block_size", np.int64),
        ("cache_group", np.int64),
        ("cache_groups", np.int64),
        # The delta rule. Its value heads are `heads`, and its key heads `kv_heads` of `head_dim`
        ("value_dim", np.int64),
        ("taps", np.int64),
        ("max_drafts", np.int64),
        ("key_head_of", np.int64),
        ("convolution", np.int64),
        ("decay_rates", np.int64),
        ("decay_biases", np.int64),
        ("states", np.int64),  # this layer's part of the first state
        ("state_stride", np.int64),
        # Filled in for each step
        ("rows", np.int64),
        ("first_task", np.int64),
        ("tasks", np.int64),
    ]
)
