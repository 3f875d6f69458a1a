"""Describes how a quantized matrix's weights are computed, whichever file format it came from.

    weight = scale * sub_scale * value - offset * sub_offset
    value  = code - zero_point, or codebook[code], or the code read as an FP8 number

Each weight has a *code*, an unsigned integer of a few bits. A *quantization group* of consecutive
inputs shares a scale, and in some schemes an offset. Two-level schemes, such as GGUF's K-quants,
keep those two for a whole *super-group*, and give each quantization group a one-byte sub-scale and
sub-offset. Elsewhere these are 1.
"""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from msgspec import Struct

ScaleType = Literal["float16", "bfloat16", "float32"]
# FP4's values are doubled to make them integers, and its scales are halved to match.
FP4_DOUBLED = 0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12


class Scheme(NamedTuple):
    """The constants of the formula above. Back ends choose their layouts from these alone."""

    bits: int
    zero_point: int = 0
    codebook: tuple[int, ...] = ()
    group_size: int = 32  # 16, or a power of two from 32 to 256
    super_group_size: int | None = None
    has_offset: bool = False
    scale_type: ScaleType = "float16"  # of the offsets too
    # The offset is stored divided by the scale. Their product wouldn't be exact in 16 bits.
    scales_offset: bool = False
    has_float8_codes: bool = False  # E4M3
    has_float8_sub_scales: bool = False  # otherwise they are int8

    @property
    def values(self) -> Sequence[int]:
        """The value of each code, if they are integers."""
        return self.codebook or range(-self.zero_point, 2**self.bits - self.zero_point)

    @property
    def inputs_per_scale(self) -> int:
        return self.super_group_size or self.group_size

    @property
    def scale_bytes(self) -> int:
        return 4 if self.scale_type == "float32" else 2

    @property
    def bytes_per_weight(self) -> float:
        """The memory that back ends need for a weight."""
        sub_scale = 1 / self.group_size if self.super_group_size else 0
        return self.bits / 8 + (1 + self.has_offset) * (
            self.scale_bytes / self.inputs_per_scale + sub_scale
        )


class QuantizedFormat(Struct, frozen=True):
    """What config.json says of quantized safetensors. Their names and shapes say the rest."""

    method: Literal["awq", "gptq", "gptq_v2", "compressed-tensors", "fp8", "modelopt", "mxfp4"]
    bits: int = 8  # of most of its weights
    group_sizes: tuple[int, ...] = ()  # all that its matrices may have, in inputs or in outputs
