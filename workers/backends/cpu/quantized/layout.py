"""How a quantized matrix lies in memory. A few options describe every supported scheme.

    weight = scale * (code - zero_point) - offset

The words are those of `camshaft.protocol.quantization`. In this package a *group* is a quantization
group, of 16 or 32 inputs, and a *block* is 32 inputs: the unit in which activations are quantized.
A *strip* holds LANES outputs for every input. Each lane of a vector is an output, and its four
bytes are four consecutive inputs, a *quad*. Two strips make a panel. A strip holds

    scales       [inputs / inputs_per_scale][scale, offset][LANES]
    sub-scales   [groups][scale, offset][LANES]    bytes, only if there are super-groups
    codes        [blocks][bits][LANES][4]          see `Layout.bit_fields`
"""

from typing import NamedTuple

from camshaft.protocol.quantization import ScaleType
from camshaft.workers.backends.cpu.codegen.host import BYTE_DOT, LANES

BLOCK = 32
QUADS_IN_BLOCK = BLOCK // 4
VECTOR_BYTES = 4 * LANES
LINE_BYTES = 64
# Where the instruction multiplies unsigned by signed bytes at full range, 8-bit codes are stored
# unsigned. Elsewhere they are signed.
ZERO_OF_BYTES = 128 if BYTE_DOT in ("vnni", "plain") else 0


class BitField(NamedTuple):
    """A run of bits in every code. In a block, it takes `width` vectors."""

    lowest_bit: int  # also the index of its first vector
    width: int

    def place_of(self, quad: int) -> tuple[int, int]:
        """Return a quad's vector within the block, and its shift within each byte."""
        vector, slot = divmod(quad, 8 // self.width)
        return self.lowest_bit + vector, slot * self.width


class Layout(NamedTuple):
    bits: int
    zero_point: int = 0
    group_size: int = BLOCK
    inputs_per_scale: int = BLOCK
    has_offset: bool = False
    scales_offset: bool = False  # these four are as in `Scheme`
    scale_type: ScaleType = "float16"
    has_float8_codes: bool = False  # its activations then stay floats
    has_float8_sub_scales: bool = False
    has_sub_scales: bool = False
    offset_shift: int = 0  # so many scales are taken off a stored offset, to match `zero_point`
    codebook: tuple[int, ...] = ()  # if given, the stored bits are an index into it
    is_full_range: bool = False  # the codes need all 8 bits

    @property
    def bit_fields(self) -> list[BitField]:
        """The fields of a code: 6 bits are 4 and 2. Powers of two never straddle two bytes."""
        low = 1 << self.bits.bit_length() - 1
        return [BitField(0, low)] + ([BitField(low, self.bits - low)] if self.bits > low else [])

    @property
    def groups_per_block(self) -> int:
        return BLOCK // self.group_size

    @property
    def factors(self) -> int:
        """The number of floats for each group: the scale, and perhaps the offset."""
        return 2 if self.has_offset else 1

    @property
    def scale_vector_bytes(self) -> int:
        return LANES * (4 if self.scale_type == "float32" else 2)

    @property
    def scale_bytes_per_block(self) -> int:
        return self.factors * self.scale_vector_bytes * BLOCK // self.inputs_per_scale

    @property
    def sub_scale_bytes_per_block(self) -> int:
        return self.factors * LANES * self.groups_per_block if self.has_sub_scales else 0

    @property
    def code_bytes_per_block(self) -> int:
        return self.bits * VECTOR_BYTES

    def codes_start(self, blocks: int) -> int:
        """Return the codes' place in a strip. It is aligned, so no vector spans two cache lines."""
        size = blocks * (self.scale_bytes_per_block + self.sub_scale_bytes_per_block)
        return size + -size % LINE_BYTES

    def strip_bytes(self, blocks: int) -> int:
        return self.codes_start(blocks) + blocks * self.code_bytes_per_block

    def unpacked(self) -> "Layout":
        """Return the layout that needs no decoding: a byte for each code, and float32 scales."""
        return Layout(
            bits=8,
            zero_point=self.zero_point,
            group_size=self.group_size,
            inputs_per_scale=self.group_size,
            has_offset=self.has_offset,
            scale_type="float32",
            has_float8_codes=self.has_float8_codes,
            is_full_range=self.is_full_range,
        )

    # A block of quantized activations is 4-byte words: the quads, the scale, and for each group
    # what the weights' zero point and offset contribute.

    def zero_word(self, group: int) -> int:
        """Return the index of the dot product's initial value: -zero_point * sum(group)."""
        return QUADS_IN_BLOCK + 1 + group

    def offset_word(self, group: int) -> int:
        """Return the index of the factor for the weights' offset: -scale * sum(group)."""
        return self.zero_word(self.groups_per_block if self.zero_point else 0) + group

    @property
    def activation_words(self) -> int:
        if self.has_float8_codes:
            return BLOCK
        return self.offset_word(self.groups_per_block if self.has_offset else 0)
