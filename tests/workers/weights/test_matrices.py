"""Quantized matrices, against the `gguf` package's `dequantize`."""

from dataclasses import replace

import gguf
import numpy as np
import pytest

from camshaft.protocol.gguf_tensors import QUANTIZED_TYPES
from camshaft.workers.weights.matrices import Quantized, join, stack
from tests.support.gguf_models import Type, as_quantized, random_blocks, random_matrix


@pytest.mark.parametrize("type_name", QUANTIZED_TYPES)
def test_dequantizing_gives_the_same_bits_as_gguf(type_name):
    """The matrix is large enough to be decoded in several goes, and its slice cuts records."""
    raw = random_blocks(type_name, 7500, 768)
    matrix = replace(as_quantized(type_name, raw), inputs=range(70, 700))
    assert matrix.rows_at_once < len(matrix) and matrix.stored_inputs == 768
    expected = gguf.dequantize(raw, Type[type_name])[:, 70:700]
    assert np.array_equal(matrix.dequantize().view(np.uint32), expected.view(np.uint32))


@pytest.mark.parametrize("type_name", QUANTIZED_TYPES)
def test_records_of_zeros_are_weights_of_zero(type_name):
    raw = np.zeros_like(random_blocks(type_name, 2, 256))
    assert not as_quantized(type_name, raw).dequantize().any()


@pytest.mark.parametrize(("second", "stays_quantized"), [("Q4_0", True), ("IQ4_NL", False)])
def test_only_parts_with_one_encoding_stay_quantized_when_joined(second, stays_quantized):
    """Q4_0 and IQ4_NL have the same decoder, but not the same scheme."""
    parts = [random_matrix("Q4_0", 3, 64), random_matrix(second, 2, 64, seed=1)]
    joined = join(parts)
    assert isinstance(joined, Quantized) == stays_quantized
    assert np.array_equal(stack([joined]), stack(parts))
