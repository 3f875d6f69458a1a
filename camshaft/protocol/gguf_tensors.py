"""The GGUF types that Camshaft reads, and where each tensor is in a model's files.

The frontend parses the files' headers, so workers only read bytes.
"""

from msgspec import Struct

from camshaft.protocol.quantization import FP4_DOUBLED, Scheme

_IQ4 = -127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113


def _grid_scheme(magnitudes: tuple[int, ...], group_size: int = 32) -> Scheme:
    """IQ1 to IQ3 look runs of weights up in a grid. Here each gets a code, with its sign on top."""
    codebook = *magnitudes, *(-each for each in magnitudes)
    bits = len(codebook).bit_length() - 1
    return Scheme(bits, 0, codebook, group_size, super_group_size=256, scale_type="float32")


GGUF_SCHEMES = {
    "Q8_0": Scheme(8, zero_point=128),
    "Q4_0": Scheme(4, zero_point=8),
    "Q4_1": Scheme(4, has_offset=True),
    "Q5_0": Scheme(5, zero_point=16),
    "Q5_1": Scheme(5, has_offset=True),
    "Q2_K": Scheme(2, has_offset=True, group_size=16, super_group_size=256),
    "Q3_K": Scheme(3, zero_point=4, group_size=16, super_group_size=256),
    "Q4_K": Scheme(4, has_offset=True, super_group_size=256),
    "Q5_K": Scheme(5, has_offset=True, super_group_size=256),
    "Q6_K": Scheme(6, zero_point=32, group_size=16, super_group_size=256),
    "IQ1_S": _grid_scheme((1, 7, 9, 0)),
    "IQ1_M": _grid_scheme((1, 7, 9, 0), group_size=16),
    "IQ2_XXS": _grid_scheme((8, 25, 43, 0)),
    "IQ2_XS": _grid_scheme((8, 25, 43, 0), group_size=16),
    "IQ2_S": _grid_scheme((8, 25, 43, 0), group_size=16),
    "IQ3_XXS": _grid_scheme((4, 12, 20, 28, 36, 44, 52, 62)),
    "IQ3_S": _grid_scheme((1, 3, 5, 7, 9, 11, 13, 15)),
    "IQ4_NL": Scheme(4, codebook=_IQ4),
    "IQ4_XS": Scheme(4, codebook=_IQ4, super_group_size=256),
    "MXFP4": Scheme(4, codebook=FP4_DOUBLED, scale_type="bfloat16"),
}
FLOAT_TYPES = "F32", "F16", "BF16"
QUANTIZED_TYPES = tuple(GGUF_SCHEMES)


class GgufTensor(Struct, array_like=True):
    file: int  # an index into the model's files
    offset: int
    size: int  # in bytes
    type_name: str
    shape: tuple[int, ...]  # in numpy's order: [outputs, inputs]
    # The head size if the converter has interleaved each head's rotary pairs, which loading undoes.
    interleaved_head_dim: int = 0

    @property
    def scheme(self) -> Scheme | None:
        """How the tensor is quantized, or None if it holds floats."""
        return GGUF_SCHEMES.get(self.type_name)
