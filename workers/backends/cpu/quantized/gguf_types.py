"""The `Layout` that holds each quantized GGUF type without loss."""

from camshaft.workers.backends.cpu.quantized.layout import ZERO_OF_BYTES, Layout

_IQ4_VALUES = -127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113
_FP4_DOUBLED = 0, 1, 2, 3, 4, 6, 8, 12
_BYTES = Layout(8, ZERO_OF_BYTES, is_full_range=True)
_IQ4 = _BYTES._replace(bits=4, table=tuple(value + ZERO_OF_BYTES for value in _IQ4_VALUES))
_FP4_TABLE = tuple(12 + sign * value for sign in (1, -1) for value in _FP4_DOUBLED)

# A type with a minimum needs no zero. Those of 5 bits have one all the same, which keeps their sums
# within 16 bits: see `dot.PairwiseDot`.
LAYOUTS: dict[str, Layout] = {
    "Q4_0": Layout(4, zero=8),
    "Q4_1": Layout(4, has_minimum=True),
    "Q5_0": Layout(5, zero=16),
    "Q5_1": Layout(5, zero=16, has_minimum=True),
    "Q8_0": _BYTES,
    "Q2_K": Layout(2, group=16, has_minimum=True, has_sub_scales=True),
    "Q3_K": Layout(3, zero=4, group=16, has_sub_scales=True),
    "Q4_K": Layout(4, has_minimum=True, has_sub_scales=True),
    "Q5_K": Layout(5, zero=16, has_minimum=True, has_sub_scales=True),
    "Q6_K": Layout(6, zero=32, group=16, has_sub_scales=True),
    "IQ4_NL": _IQ4,
    "IQ4_XS": _IQ4._replace(has_sub_scales=True),
    "MXFP4": Layout(4, zero=12, scale_type="bfloat16", table=_FP4_TABLE),
    # What `quantization="int8"` makes: Q8_0, with scales that have the range of a float32.
    "int8": _BYTES._replace(scale_type="bfloat16"),
}
