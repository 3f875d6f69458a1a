"""Each type's native functions, against the `gguf` package's `dequantize`."""

import ctypes
import os
import re
import subprocess
import sys
from dataclasses import replace
from functools import partial

import gguf
import numpy as np
import pytest

from camshaft.protocol.gguf_tensors import GGUF_SCHEMES, QUANTIZED_TYPES
from camshaft.workers.backends.cpu.codegen import native
from camshaft.workers.backends.cpu.codegen.host import FEATURES, LANES, TILE_WIDTH
from camshaft.workers.backends.cpu.quantized.kernels import kernels_for
from camshaft.workers.backends.cpu.quantized.packing import layout_for, write_strips
from camshaft.workers.backends.cpu.quantized.repacking import strip_writer
from camshaft.workers.backends.cpu.quantized.tile import Arguments, emit_multiply, tile_rows
from tests.support.gguf_models import Type, as_quantized, random_blocks
from tests.support.processes import CHECKOUT

INPUTS, BLOCKS = 512, 16


def call(address, *arguments):
    values = [each.ctypes.data if isinstance(each, np.ndarray) else each for each in arguments]
    ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * len(values))(address)(*values)


class Panel:
    def __init__(self, type_name, raw):
        self.layout = layout = layout_for(GGUF_SCHEMES[type_name])
        self.kernels, self.weights = kernels_for(layout), gguf.dequantize(raw, Type[type_name])
        self.strips = np.zeros((2, layout.strip_bytes(BLOCKS)), np.uint8)
        matrix = as_quantized(type_name, raw)
        write_strips(matrix, np.arange(TILE_WIDTH).reshape(2, LANES), self.strips)

    def multiply(self, values, unpacks=False):
        kernels, strips, function = self.kernels, self.strips, self.kernels.multiply
        rows = np.zeros((len(values), BLOCKS * self.layout.activation_words), np.float32)
        for source, target in zip(values.astype(np.float32), rows, strict=True):
            call(kernels.quantize, BLOCKS, source, target)
        if unpacks:
            strips = np.zeros((2, self.layout.unpacked().strip_bytes(BLOCKS)), np.uint8)
            function = kernels.multiply_unpacked
            for packed, unpacked in zip(self.strips, strips, strict=True):
                call(kernels.unpack, BLOCKS, packed, unpacked)
        products = np.zeros((len(values), TILE_WIDTH), np.float32)
        call(function, len(rows), BLOCKS, rows, rows.shape[1], *strips, products, *strips, 0)
        return products

    def assert_exact(self, values):
        """For values that quantizing leaves as they are."""
        expected = values @ self.weights.T.astype(np.float64)
        sizes = np.abs(values) @ np.abs(self.weights.T)
        assert (np.abs(self.multiply(values) - expected) <= 2e-6 * sizes).all()


def check_type(type_name):
    panel = Panel(type_name, random_blocks(type_name, TILE_WIDTH, INPUTS))
    for output, expected in enumerate(panel.weights):
        found, strip = np.zeros(INPUTS, np.float32), panel.strips[output // LANES]
        call(panel.kernels.read_output, BLOCKS, strip, output % LANES, found)
        assert np.abs(found - expected).max() < 1e-7

    rng, rows = np.random.default_rng(0), tile_rows(panel.layout)
    values = rng.integers(-127, 128, (rows, BLOCKS, 32)).astype(np.float64)
    values[:, :, 5] = 127
    panel.assert_exact((values * 2.0 ** rng.integers(-6, 3, (rows, BLOCKS, 1))).reshape(rows, -1))

    values = rng.normal(size=(rows, INPUTS))
    alone = np.concatenate([panel.multiply(row[None]) for row in values])
    exact = values @ panel.weights.T
    assert np.linalg.norm(alone - exact) < 0.008 * np.linalg.norm(exact)
    for count in range(1, rows + 1):
        for unpacks in (False, True):
            assert np.array_equal(panel.multiply(values[:count], unpacks), alone[:count])


@pytest.mark.parametrize("type_name", QUANTIZED_TYPES)
def test_weights_and_products_are_exact_and_independent_of_other_rows(type_name):
    check_type(type_name)


@pytest.mark.parametrize("type_name", QUANTIZED_TYPES)
def test_the_largest_sums_do_not_overflow(type_name):
    """Each byte pattern fills whole blocks, but for the scales, which stay as they were."""
    raw = random_blocks(type_name, TILE_WIDTH, INPUTS)
    blocks = raw.reshape(TILE_WIDTH, -1, gguf.GGML_QUANT_SIZES[Type[type_name]][1])
    numbers = {"Q2_K": slice(80), "Q3_K": slice(108), "Q6_K": slice(208), "IQ1_M": slice(48)}.get(
        type_name
    )
    scale_bytes = {"MXFP4": 1, "Q4_1": 4, "Q5_1": 4, "Q4_K": 4, "Q5_K": 4}.get(type_name, 2)
    for output, pattern in enumerate([0x00, 0xFF, 0x7F, 0x80, 0x77]):
        blocks[output, :, numbers or slice(scale_bytes, None)] = pattern
    Panel(type_name, raw).assert_exact(np.array([[127.0] * INPUTS, [-127.0] * INPUTS]))


def test_a_nan_reaches_every_output_and_zeros_give_zeros():
    values = np.zeros((2, INPUTS))
    values[1, 70] = np.nan
    clean, poisoned = Panel("Q4_K", random_blocks("Q4_K", TILE_WIDTH, INPUTS)).multiply(values)
    assert not clean.any() and np.isnan(poisoned).all()


AVX2 = "+avx,+avx2,+fma,+f16c"
AVX512 = f"{AVX2},+avx512f,+avx512bw,+avx512vl,+avx512dq"


def run_with(features, program):
    environment = os.environ | {"NUMBA_CPU_NAME": "x86-64", "NUMBA_CPU_FEATURES": features}
    subprocess.run([sys.executable, "-c", program], env=environment, cwd=CHECKOUT, check=True)


@pytest.mark.parametrize(
    "features",
    [
        pytest.param("+avx,+f16c", marks=pytest.mark.long),
        AVX2,
        f"{AVX2},+avxvnni",
        pytest.param(AVX512, marks=pytest.mark.long),
    ],
    ids=["plain IR", "AVX2", "AVX-VNNI", "AVX-512 without VNNI"],
)
def test_older_instruction_sets(features):
    if not set(features.split(",")) <= set(FEATURES.split(",")):
        pytest.skip("this CPU lacks it")
    run_with(features, f"from {__name__} import *; check_type('Q6_K'); check_type('IQ4_NL')")


def test_vnni_compiles_to_its_instruction_on_any_x86():
    """Few CPUs can run AVX-VNNI, and LLVM has changed this intrinsic's types between releases."""
    if "+avx2" not in FEATURES:
        pytest.skip("not an x86 CPU")
    run_with(f"{AVX2},+avxvnni", f"from {__name__} import *; check_vnni_encoding()")


def check_vnni_encoding():
    layout = layout_for(GGUF_SCHEMES["Q4_0"]).unpacked()
    function = native.Function(emit_multiply, (layout, 1), len(Arguments._fields))
    code = native.emit_object([function], native._host_machine())
    # vpdpbusd at 256 bits with a VEX prefix. The EVEX form would need AVX-512.
    assert len(re.findall(rb"\xc4[\x02\x22\x42\x62\x82\xa2\xc2\xe2].\x50", code, re.DOTALL)) > 300


@pytest.mark.parametrize("type_name", QUANTIZED_TYPES)
def test_the_compiled_packing_writes_what_numpy_does(type_name):
    block_bytes = gguf.GGML_QUANT_SIZES[Type[type_name]][1]
    rng = np.random.default_rng(0)
    whole = as_quantized(type_name, rng.integers(0, 256, (30, 4 * block_bytes), np.uint8))
    whole = replace(whole, records=whole.records[:, 1:])  # a rank's slice of the inputs
    parts = [replace(whole, records=records) for records in np.split(whole.records, [7])]
    rows = rng.integers(-1, 30, (5, LANES))
    size = layout_for(whole.scheme).strip_bytes(whole.stored_inputs // 32)
    ours, expected = np.zeros((2, len(rows), size), np.uint8)
    (write := strip_writer(parts))(rows, ours)
    write_strips(whole, rows, expected)
    assert np.array_equal(ours, expected)
    assert isinstance(write, partial) == type_name.startswith(("MXFP4", "IQ1", "IQ2", "IQ3"))
