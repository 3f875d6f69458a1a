"""Where a GGUF model's tensors are. The frontend parses the files, and workers only read bytes."""

from msgspec import Struct

FLOAT_TYPES = "F32", "F16", "BF16"
PACKED_ON_GPU = "Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K"
QUANTIZED_TYPES = (*PACKED_ON_GPU, "IQ4_NL", "IQ4_XS", "MXFP4")


class GgufTensor(Struct, array_like=True):
    file: int  # an index into the model's files
    offset: int
    size: int  # in bytes
    type_name: str
    block_size: int  # the values in a block. 1 for floats
    shape: tuple[int, ...]  # as numpy orders it: [outputs, inputs]
    # Not 0 if the converter has put each head's rotating pairs side by side, which we undo.
    interleaved_head_dim: int = 0
