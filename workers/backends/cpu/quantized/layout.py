"""How a quantized matrix lies in memory. A few options describe every supported type.

    weight = scale * (number - zero) - minimum

A *group* of 16 or 32 inputs shares its scale and minimum. A *block* is 32 inputs: the unit in which
activations are quantized. A *strip* holds LANES outputs for every input, so that each lane of a
vector is an output, and its four bytes are four consecutive inputs: a *quad*. A strip is

    scales       [spans][scale, minimum][LANES]    a span is a group, or 256 inputs with sub-scales
    sub-scales   [groups][scale, minimum][LANES]   int8 factors of the span's scale and minimum
    numbers      [blocks][bits][LANES][4]          see `Layout.bit_fields`

Two strips make a panel, as for floats.
"""

from typing import Literal, NamedTuple

from camshaft.workers.backends.cpu.codegen.host import BYTE_DOT, LANES

BLOCK = 32
QUADS_IN_BLOCK = BLOCK // 4
LONG_SPAN = 256
VECTOR_BYTES = 4 * LANES
LINE_BYTES = 64
# Where the instruction multiplies unsigned by signed bytes at full range, 8-bit numbers are stored
# unsigned. Elsewhere they are signed.
ZERO_OF_BYTES = 128 if BYTE_DOT in ("vnni", "plain") else 0


class BitField(NamedTuple):
    """Some bits of every number. A block's field takes `width` vectors."""

    lowest_bit: int  # also the index of its first vector
    width: int

    def place_of(self, quad: int) -> tuple[int, int]:
        """The vector within the block, and the shift within each byte."""
        vector, slot = divmod(quad, 8 // self.width)
        return self.lowest_bit + vector, slot * self.width


class Layout(NamedTuple):
    bits: int
    zero: int = 0
    group: int = BLOCK
    has_minimum: bool = False
    has_sub_scales: bool = False
    scale_type: Literal["float16", "bfloat16", "float32"] = "float16"
    table: tuple[int, ...] = ()  # if given, the stored bits are an index into it
    is_full_range: bool = False  # the numbers need all 8 bits

    @property
    def bit_fields(self) -> list[BitField]:
        """Widths are powers of two, so that no number straddles two bytes: 6 bits are 4 and 2."""
        low = 1 << self.bits.bit_length() - 1
        return [BitField(0, low)] + ([BitField(low, self.bits - low)] if self.bits > low else [])

    @property
    def groups_in_block(self) -> int:
        return BLOCK // self.group

    @property
    def span(self) -> int:
        return LONG_SPAN if self.has_sub_scales else self.group

    @property
    def factors(self) -> int:
        """The scale, and perhaps the minimum."""
        return 2 if self.has_minimum else 1

    @property
    def scale_vector_bytes(self) -> int:
        return LANES * (4 if self.scale_type == "float32" else 2)

    @property
    def scale_bytes_for_block(self) -> int:
        return self.factors * self.scale_vector_bytes * BLOCK // self.span

    @property
    def sub_scale_bytes_for_block(self) -> int:
        return self.factors * LANES * self.groups_in_block if self.has_sub_scales else 0

    @property
    def number_bytes_for_block(self) -> int:
        return self.bits * VECTOR_BYTES

    def numbers_offset(self, blocks: int) -> int:
        """In a strip of that many blocks. It is rounded up, so that no vector straddles a line."""
        size = blocks * (self.scale_bytes_for_block + self.sub_scale_bytes_for_block)
        return size + -size % LINE_BYTES

    def strip_bytes(self, blocks: int) -> int:
        return self.numbers_offset(blocks) + blocks * self.number_bytes_for_block

    def unpacked(self) -> "Layout":
        """The same weights with a byte for each number and plain scales: no work to decode."""
        return self._replace(bits=8, has_sub_scales=False, scale_type="float32", table=())

    # A block of quantized activations is 4-byte words: the quads, the scale, and for each group
    # what the weights' zero and minimum contribute.

    def zero_word(self, group: int) -> int:
        """The dot product's start: -zero times the group's sum."""
        return QUADS_IN_BLOCK + 1 + group

    def minimum_word(self, group: int) -> int:
        """The minimum's factor: minus the group's sum, times the scale."""
        return self.zero_word(self.groups_in_block if self.zero else 0) + group

    @property
    def activation_words(self) -> int:
        return self.minimum_word(self.groups_in_block if self.has_minimum else 0)
