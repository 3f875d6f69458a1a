"""Weights that can't fit are refused by the size that they would have."""

from unittest import mock

import pytest

from camshaft import ConfigError
from camshaft.config import build_config
from camshaft.frontend.model.families import read_shape
from camshaft.frontend.model.loading import find_model
from camshaft.protocol.messages import ModelSource, Start
from camshaft.protocol.weight_memory import check_weights_fit, weight_bytes_by_rank
from tests.support.gguf_models import save_quantized_model
from tests.support.models import TINY_SHAPE

LLAMA = TINY_SHAPE | {"model_type": "llama"}


@pytest.mark.parametrize(
    ("settings", "weight_size"),
    [({}, 2), ({"quantization": "int8"}, 1), ({"backend": "reference"}, 4)],
)
def test_weights_are_refused_by_their_size_once_loaded(settings, weight_size):
    sizes = {"vocab_size": 10**6, "hidden_size": 1000, "intermediate_size": 1}
    shape = read_shape(LLAMA | sizes)  # two tables of 1e9 weights
    start = Start(build_config({"model": "m", **settings}), ModelSource(shape, []))
    with mock.patch("camshaft.protocol.weight_memory.available_memory") as free:
        free.return_value = 2.1e9 * weight_size
        check_weights_fit(start.config, weight_bytes_by_rank(start))
        free.return_value = 1.9e9 * weight_size
        with pytest.raises(ConfigError, match=f"The weights take {2 * weight_size}.0 GB"):
            check_weights_fit(start.config, weight_bytes_by_rank(start))


@pytest.mark.parametrize(("type_name", "bits"), [("Q4_K", 4.625), ("IQ4_XS", 4.3125)])
def test_a_gguf_file_counts_as_it_lies_on_a_gpu(tmp_path, type_name, bits):
    model = str(save_quantized_model(tmp_path / "model.gguf", [type_name]))
    start = find_model(build_config({"model": model, "backend": "cuda", "device": "cpu"})).start
    assert weight_bytes_by_rank(start) == [pytest.approx(2_032_896 * bits / 8, rel=0.01)]
