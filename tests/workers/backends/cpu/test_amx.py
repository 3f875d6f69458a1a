"""AMX gives the same bits as the vector kernels, so the number of rows may choose between them."""

import random
import sys

import numpy as np
import pytest

from camshaft.protocol.gguf_tensors import QUANTIZED_TYPES
from camshaft.workers.backends.cpu import products
from camshaft.workers.backends.cpu.codegen import amx
from camshaft.workers.backends.cpu.codegen.host import HAS_AMX
from camshaft.workers.backends.cpu.codegen.native import Function, compile_functions
from camshaft.workers.backends.cpu.kernels import amx_int16
from tests.support.gguf_models import random_matrix, save_quantized_model
from tests.support.linear_layers import multiply, pack
from tests.support.models import FAMILIES
from tests.support.processes import CHECKOUT, run
from tests.support.random_checkpoints import (
    pool_in_one_step,
    save_random_model,
    score_in_one_step,
    start_runner,
)
from tests.support.sentence_models import ENCODER_SHAPE

pytestmark = pytest.mark.skipif(not HAS_AMX, reason="this CPU has no AMX, or Linux refuses it")

NEVER = 1 << 30  # as `AMX_MIN_ROWS`
PROMPT = random.Random(0).choices(range(261), k=150)
SMALL = {"dtype": "auto", "max_num_seqs": 2, "max_model_len": 256}


@pytest.fixture
def assert_same_bits(monkeypatch):
    """Return a function that calls `compute` with AMX wherever it can be used, and without it."""

    def compare(compute):
        results = []
        for min_rows in (amx.ROWS, NEVER):
            monkeypatch.setattr(products, "AMX_MIN_ROWS", min_rows)
            results.append(np.array(compute(), np.float32))
        assert np.isfinite(results[0]).any()
        for result in results:
            result[np.isnan(result)] = np.nan  # NaNs may differ in sign and payload
        assert results[0].tobytes() == results[1].tobytes()

    return compare


def awkward_rows(rng, rows, inputs):
    """Return random rows of any size, with rows of zeros, extremes, a NaN and an infinity."""
    values = rng.normal(size=(rows, inputs)) * 10.0 ** rng.integers(-20, 20, (rows, 1))
    zeros, ones, minus_ones, peak, trough, nan, infinity = rng.permutation(rows)[:7]
    values[[zeros, peak, trough]] = 0
    values[ones] = 1
    values[minus_ones] = -1
    values[peak, -1] = 1
    values[trough, 0] = -1
    values[nan, -1] = np.nan
    values[infinity, 0] = np.inf
    return values


@pytest.mark.parametrize("linear", ["int16", "int8"])
@pytest.mark.parametrize("inputs", [1, 2, 31, 63, 64, 65, 129, 384, 1000, 9001])
def test_ragged_shapes(assert_same_bits, linear, inputs):
    rng = np.random.default_rng(inputs)
    for rows in (16, 17, *rng.integers(18, 300, 3).tolist()):
        matrix = pack(random_matrix("F32", int(rng.integers(1, 200)), inputs), linear)
        values = awkward_rows(rng, rows, inputs)
        assert_same_bits(lambda values=values, matrix=matrix: multiply(values, matrix))


@pytest.mark.parametrize("numbers", [range(-32768, 32768), [-32768], [32767], [-1, 255, -256]])
def test_int16_sums_wrap_around_alike(assert_same_bits, numbers):
    """Rounding never makes weights this large, so they are written straight into the panels."""
    rng = np.random.default_rng(0)
    matrix = pack(random_matrix("F32", 64, 1024))
    weights = matrix.parts[0].planes.view(np.int16)
    weights[:] = rng.choice(numbers, weights.shape)
    values = awkward_rows(rng, 40, 1024)
    assert_same_bits(lambda: multiply(values, matrix))


@pytest.mark.parametrize("type_name", QUANTIZED_TYPES)
def test_every_quantized_type(assert_same_bits, type_name):
    rng = np.random.default_rng(0)
    for rows, outputs, inputs in [(16, 1, 256), (37, 45, 768), (131, 96, 512)]:
        weights = random_matrix(type_name, outputs, inputs)
        weights.records[0] = rng.integers(0, 256, weights.records[0].shape) if outputs > 1 else 1
        matrix = pack(weights)
        values = awkward_rows(rng, rows, inputs)
        assert_same_bits(lambda values=values, matrix=matrix: multiply(values, matrix))


def test_amx_runs_from_its_minimum_of_rows_on(monkeypatch):
    """Without this, the other tests could pass by never using AMX."""
    [nothing] = compile_functions("nothing", [Function(lambda builder: None, (), 0)])
    monkeypatch.setattr(amx_int16, "kernels_for", lambda *_: amx.AmxKernels(nothing, nothing))
    matrix = pack(random_matrix("F32", 32, 64))
    assert multiply(np.ones((products.AMX_MIN_ROWS - 1, 64)), matrix).all()
    assert not multiply(np.ones((products.AMX_MIN_ROWS, 64)), matrix).any()


def scores(model, prompt=PROMPT, **settings):
    found = score_in_one_step(start_runner(str(model), **SMALL | settings), prompt, 2)
    return [[score.logprob, *score.top_logprobs] for score in found]


@pytest.mark.parametrize("quantization", [None, "int8"])
@pytest.mark.parametrize("family", ["llama", "gpt2", "granitemoe", "gemma4_text with experts"])
def test_whole_decoders(assert_same_bits, tmp_path, family, quantization):
    model = save_random_model(tmp_path, family, **FAMILIES[family])
    assert_same_bits(lambda: scores(model, quantization=quantization))


def test_a_whole_gguf_model(assert_same_bits, tmp_path):
    model = save_quantized_model(tmp_path / "model.gguf", QUANTIZED_TYPES)
    assert_same_bits(lambda: scores(model))


@pytest.mark.parametrize("family", ["llama", "granitemoe", "gemma3_text"])
def test_chains_in_a_decoder(assert_same_bits, tmp_path, family):
    """A step needs this many rows for two threads to make chains."""
    model = save_random_model(tmp_path, family, **FAMILIES[family], mlp_bias=family == "llama")
    sizes = {"max_model_len": 1024, "max_num_batched_tokens": 1024, "num_threads": 2}
    expected = scores(model, PROMPT, **sizes)  # in a step that makes none
    assert scores(model, PROMPT * 6, **sizes)[: len(expected)] == expected
    assert_same_bits(lambda: scores(model, PROMPT * 6, **sizes))


@pytest.mark.parametrize("quantization", [None, "int8"])
@pytest.mark.parametrize("threads", [1, 2, 3], ids=["chains", "chains on two threads", "no chains"])
def test_a_whole_encoder(assert_same_bits, tmp_path, quantization, threads):
    shape = ENCODER_SHAPE | {"architectures": ["BertModel"], "type_vocab_size": 2}
    model = str(save_random_model(tmp_path, "bert", **shape))
    settings = {"dtype": "auto", "quantization": quantization, "num_threads": threads}
    inputs = [PROMPT[length : 2 * length] for length in range(1, 42)]
    runner = start_runner(model, **settings)
    alone = [pool_in_one_step(runner, [each])[0] for each in inputs]
    assert np.array_equal(pool_in_one_step(runner, inputs), alone)
    assert_same_bits(lambda: pool_in_one_step(start_runner(model, **settings), inputs))


WITH_A_SMALL_SIGNAL_STACK = """
import ctypes
memory = ctypes.create_string_buffer(8192)
stack = (ctypes.c_size_t * 3)(ctypes.addressof(memory), 0, len(memory))
assert ctypes.CDLL(None).sigaltstack(stack, None) == 0
from camshaft.workers.backends.cpu.codegen import host
assert not host.HAS_AMX and host.BYTE_DOT == "vnni"
assert "+amx" not in host.FEATURES  # which names the kernel cache's folder
"""


def test_vnni_is_used_if_linux_refuses_amx():
    done = run(sys.executable, "-c", WITH_A_SMALL_SIGNAL_STACK, cwd=CHECKOUT)
    assert done.returncode == 0, done.stderr
