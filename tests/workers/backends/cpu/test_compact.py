"""bfloat16 weights as int16 in 12 bits."""

from itertools import product

import ml_dtypes
import numpy as np
import pytest

from camshaft.workers.backends.cpu.codegen.host import COMPACTS_WEIGHTS, TILE_ROWS
from tests.support.linear_layers import multiply, pack

pytestmark = pytest.mark.skipif(not COMPACTS_WEIGHTS, reason="this CPU keeps plain int16")


def as_kept(weights):
    """Read the weights back, by multiplying them by the identity."""
    return multiply(np.eye(weights.shape[1], dtype=np.float32), pack(weights)).T


def bell_curve(outputs, inputs):
    return np.random.default_rng(inputs).normal(size=(outputs, inputs)).astype(ml_dtypes.bfloat16)


def test_they_take_three_quarters_of_the_memory():
    weights = bell_curve(64, 256)
    assert pack(weights).parts[0].planes.nbytes == 0.75 * weights.nbytes


@pytest.mark.parametrize("scale", [2.0**-60, 1.0, 2.0**40])
def test_every_size_and_factor_is_kept_exactly(scale):
    values = [sign * size << shift for sign, size, shift in product((1, -1), range(256), range(7))]
    weights = np.zeros((len(values), 11))
    weights[:, -1] = 255 << 6  # the peak, which sets the scale
    weights[range(len(values)), np.arange(len(values)) % 10] = values
    kept = as_kept((weights * scale).astype(ml_dtypes.bfloat16))
    np.testing.assert_allclose(kept / scale, weights, rtol=1e-6)


@pytest.mark.parametrize(("inputs", "outlier", "most"), [(576, 0, 1), (2048, 0, 1), (576, 20, 3)])
def test_their_error_against_that_of_plain_int16(inputs, outlier, most):
    """It is smaller, unless an output's peak is so high that it sets the scale."""
    weights = bell_curve(48, inputs)
    weights[:, 7] = outlier
    exact = weights.astype(np.float32)  # which isn't stored compactly
    compact, plain = (np.square(as_kept(each) - exact).mean() for each in (weights, exact))
    assert compact < most * plain


@pytest.mark.parametrize("inputs", [1, 2, 7, 33, 1000, 9001])
def test_a_row_has_the_same_bits_alone_and_among_others(inputs):
    """A lone tile widens the weights for itself. Of several, the first widens them for all."""
    weights = bell_curve(37, inputs)
    matrix = pack(weights)
    values = np.random.default_rng(0).normal(size=(25 * TILE_ROWS, inputs)).astype(np.float32)
    together = multiply(values, matrix)
    expected = values @ weights.astype(np.float32).T
    np.testing.assert_allclose(together, expected, atol=0.005 * inputs**0.5)
    for rows in range(1, 2 * TILE_ROWS + 2):
        assert multiply(values[-rows:], matrix).tobytes() == together[-rows:].tobytes()


def test_a_weight_that_is_not_finite_spoils_only_its_own_output():
    weights = bell_curve(40, 64)
    weights[3, 5], weights[20, 0] = np.nan, np.inf
    [result] = multiply(np.ones((1, 64), np.float32), pack(weights))
    assert np.flatnonzero(~np.isfinite(result)).tolist() == [3, 20]
