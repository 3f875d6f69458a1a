"""One recorded operation: a row of the table that `program` runs."""

import numpy as np

EMBED, EMBED_POSITIONS, ANGLES, NORMALIZE, ROUND, KEEP_ROWS, ADD, GATE = range(8)
STORE_KV, ATTEND, LINEAR, ADD_LINEAR, ACTIVATED_LINEAR, GATED_LINEAR = range(8, 14)
BFLOAT16, FLOAT16, FLOAT32, INT16_PAIRS, BFLOAT16_PAIRS, QUANTIZED = range(6)

# Memory is named by address. Strides and widths count 4-byte words.
OPERATION = np.dtype(
    [
        ("kind", np.int64),
        ("only_output_rows", np.int64),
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
        ("scale", np.float64),  # of an embedding, of queries, or an activation's slope
        ("cubic", np.float64),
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
        # Attention
        ("rotates", np.int64),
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
        # Filled in for each step
        ("rows", np.int64),
        ("first_task", np.int64),
        ("tasks", np.int64),
    ]
)
