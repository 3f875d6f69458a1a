"""Describes how a quantized matrix's weights are computed, whichever file format it came from.

    weight = scale * sub_scale * value - offset * sub_offset
    value  = code - zero_point, or codebook[code]

Each weight has a *code*, an unsigned integer of a few bits. A *quantization group* of consecutive
inputs shares a scale, and in some schemes an offset. Two-level schemes, such as GGUF's K-quants,
keep those two for a whole *super-group*, and give each quantization group an int8 sub-scale and
sub-offset. Elsewhere these are 1.
"""

from collections.abc import Sequence
from typing import Literal, NamedTuple


class Scheme(NamedTuple):
    """The constants of the formula above. Back ends choose their layouts from these alone."""

    bits: int
    zero_point: int = 0
    codebook: tuple[int, ...] = ()
    group_size: int = 32
    super_group_size: int | None = None
    has_offset: bool = False
    scale_type: Literal["float16", "bfloat16"] = "float16"  # of the offsets too

    @property
    def values(self) -> Sequence[int]:
        """The value of each code."""
        return self.codebook or range(-self.zero_point, 2**self.bits - self.zero_point)

    @property
    def inputs_per_scale(self) -> int:
        return self.super_group_size or self.group_size

    @property
    def stays_packed_on_gpu(self) -> bool:
        """True if the Triton kernels can read this scheme. Others are dequantized as they load."""
        return not self.codebook and self.scale_type == "float16"
