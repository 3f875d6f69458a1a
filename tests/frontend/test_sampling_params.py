import pickle

import numpy as np
import pytest

from camshaft import InvalidRequestError, SamplingParams


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("temperature", -1),
        ("temperature", float("nan")),
        ("temperature", "hot"),
        ("temperature", 10**400),
        ("top_p", 0),
        ("top_k", 1.5),
        ("seed", 2**64),
        pytest.param("seed", 10**5000, id="seed-huge"),
        ("n", 0),
        ("n", True),
        ("max_tokens", -1),
        ("min_tokens", 17),
        ("stop", [""]),
        ("stop", ["\ud800"]),
        ("stop", ["x"] * 65),
        ("stop", 5),
        ("stop_token_ids", [-1]),
        ("logit_bias", {"x": 1}),
        ("logit_bias", {1: float("inf")}),
        ("ignore_eos", "yes"),
        ("temprature", 1),
    ],
)
def test_a_bad_sampling_parameter_is_named(name, value):
    with pytest.raises(InvalidRequestError, match=name):
        SamplingParams(**{name: value})


def test_sampling_parameters_become_plain_values_that_can_be_copied():
    params = SamplingParams(top_k=np.int32(3), stop="x", logit_bias={"7": np.float32(1)})
    assert (type(params.top_k), params.stop, params.logit_bias) == (int, ["x"], {7: 1.0})
    assert pickle.loads(pickle.dumps(params)) == params  # users hand them to their own pools
