"""CPUs that this machine isn't: x86 without F16C, which it can play, and Arm, which it can't.

Each check runs in a process of its own, since the instruction set is chosen at import.
"""

import os
import platform
import re
import sys

import numpy as np
import pytest

from tests.support.processes import CHECKOUT, run

pytestmark = pytest.mark.skipif(
    platform.machine() != "x86_64", reason="they play other CPUs on x86"
)

X86_64_V2 = "+sse3,+ssse3,+sse4.1,+sse4.2,+popcnt,+cx16"
ARM_CPUINFO = (
    "processor\t: 0\nFeatures\t: fp asimd aes {}\n\nprocessor\t: 1\nFeatures\t: fp asimd {}\n"
)


@pytest.fixture
def check(tmp_path):
    """Its kernels are altered, so they must stay out of the real cache."""

    def in_a_process(call, **environment):
        program, environment["XDG_CACHE_HOME"] = f"from {__name__} import *; {call}", str(tmp_path)
        done = run(sys.executable, "-c", program, env=os.environ | environment, cwd=CHECKOUT)
        assert done.returncode == 0, done.stderr

    return in_a_process


@pytest.mark.long
@pytest.mark.parametrize("features", [X86_64_V2, ""], ids=["with features", "by name alone"])
def test_float16_converts_both_ways_without_f16c(check, features):
    check("convert_float16()", NUMBA_CPU_NAME="x86-64-v2", NUMBA_CPU_FEATURES=features)


@pytest.mark.long
def test_quantized_kernels_read_their_scales_without_f16c(check):
    check(
        "use_tiles_of_one_row(); multiply('Q4_0')",
        NUMBA_CPU_NAME="x86-64-v2",
        NUMBA_CPU_FEATURES=X86_64_V2,
    )


@pytest.mark.long
def test_arm_uses_sdot_if_the_kernel_says_that_every_core_has_it(check):
    check("compile_for_arm('asimddp', 'asimddp', uses_sdot=True)")
    check("compile_for_arm('asimddp', 'crc32', uses_sdot=False)")


@pytest.mark.long
def test_the_kernels_around_sdot_are_exact(check):
    """The instruction itself is played by what Arm's manual says that it does."""
    features = f"{X86_64_V2},+dotprod"
    call = "use_tiles_of_one_row(); play_sdot(); multiply('Q8_0'); multiply('Q4_K')"
    check(call, NUMBA_CPU_NAME="x86-64-v2", NUMBA_CPU_FEATURES=features)


def convert_float16():
    """Every float16, and the floats at and beside every tie between two of them."""
    import numba

    from camshaft.workers.backends.cpu.codegen import simd, tile
    from camshaft.workers.backends.cpu.codegen.host import LANES

    floats, load, store = simd.floats, simd.load, simd.store
    store_float16 = simd.float16_storer(LANES, 1)

    @numba.njit
    def widen(halves, values):
        for first in range(0, len(halves), 2 * LANES):
            source = floats(halves.ctypes.data) + first // 2
            low, high = tile.read_float16(source, source + LANES // 2)
            store(floats(values.ctypes.data) + first, low)
            store(floats(values.ctypes.data) + first + LANES, high)

    @numba.njit
    def narrow(values, halves):
        for first in range(0, len(values), LANES):
            vector = load(floats(values.ctypes.data) + first)
            store_float16(floats(halves.ctypes.data), first, vector)

    def assert_same(found, expected):
        is_nan, bits = np.isnan(expected), f"u{expected.itemsize}"
        assert np.array_equal(np.isnan(found), is_nan)
        assert np.array_equal(found[~is_nan].view(bits), expected[~is_nan].view(bits))

    halves, values = np.arange(1 << 16, dtype=np.uint16), np.zeros(1 << 16, np.float32)
    widen(halves, values)
    assert_same(values, halves.view(np.float16).astype(np.float32))

    with np.errstate(invalid="ignore"):
        ties = (values + np.roll(values, 1)) / 2
        anything = np.random.default_rng(0).integers(0, 1 << 32, 1 << 16, np.uint32)
        beside = [np.nextafter(ties, np.float32(side)) for side in (-np.inf, np.inf)]
        values = np.concatenate([values, ties, *beside, anything.view(np.float32)])
        halves = np.zeros(len(values), np.uint16)
        narrow(values, halves)
        assert_same(halves.view(np.float16), values.clip(-65504, 65504).astype(np.float16))


def use_tiles_of_one_row():
    """A kernel has code for every number of rows, which takes most of its time to compile."""
    from camshaft.workers.backends.cpu.codegen import host

    host.TILE_ROWS = 1


def multiply(type_name):
    from tests.support.gguf_models import random_blocks
    from tests.workers.backends.cpu.quantized.test_kernels import INPUTS, TILE_WIDTH, Panel

    values = np.random.default_rng(0).integers(-127, 128, (1, INPUTS)).astype(np.float64)
    values[:, ::32] = 127  # so that quantizing leaves them as they are
    panel = Panel(type_name, random_blocks(type_name, TILE_WIDTH, INPUTS))
    panel.assert_exact(values)
    assert np.array_equal(panel.multiply(values, unpacks=True), panel.multiply(values))


def compile_for_arm(first_core, second_core, uses_sdot):
    """Plays Linux on Arm as LLVM and the kernel describe it. The code is never run."""
    from pathlib import Path
    from unittest import mock

    from llvmlite import binding

    detected = binding.targets.FeatureMap({"neon": True, "fp-armv8": True, "crc": True})
    cpuinfo, read_text = ARM_CPUINFO.format(first_core, second_core), Path.read_text

    def read(path, *arguments, **options):
        return cpuinfo if path == Path("/proc/cpuinfo") else read_text(path, *arguments, **options)

    with (
        mock.patch.object(binding, "get_host_cpu_features", lambda: detected),
        mock.patch.object(platform, "machine", lambda: "aarch64"),
        mock.patch.object(Path, "read_text", read),
    ):
        use_tiles_of_one_row()  # the import finds the features
    from camshaft.protocol.gguf_tensors import GGUF_SCHEMES
    from camshaft.workers.backends.cpu.codegen import native
    from camshaft.workers.backends.cpu.quantized.packing import layout_for
    from camshaft.workers.backends.cpu.quantized.tile import Arguments, emit_multiply

    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    arm = binding.Target.from_triple("aarch64-unknown-linux-gnu")
    with (
        mock.patch.object(binding.Target, "from_default_triple", lambda: arm),
        mock.patch.object(native, "CPU_NAME", "generic"),
    ):
        machine = native._host_machine()
    function = native.Function(
        emit_multiply, (layout_for(GGUF_SCHEMES["Q4_0"]), 1), len(Arguments._fields)
    )
    code = native.emit_object([function], machine)
    words = np.frombuffer(code, np.uint32, len(code) // 4)
    by_vector, by_element = words & 0xFFE0FC00 == 0x4E809400, words & 0xFFC0F400 == 0x4F80E000
    assert ((by_vector | by_element).sum() >= 32) == uses_sdot
    assert not re.search(rb"__extendhfsf2|__gnu_h2f_ieee", code)


def play_sdot():
    from llvmlite import ir

    from camshaft.workers.backends.cpu.quantized import dot

    def sdot(builder, name, kind, total, left, right):
        assert name == "llvm.aarch64.neon.sdot.v4i32.v16i8"
        wide = ir.VectorType(ir.IntType(32), 16)
        products = builder.mul(builder.sext(left, wide), builder.sext(right, wide))
        for byte in range(4):
            total = builder.add(total, dot.pick(builder, products, range(byte, 16, 4)))
        return total

    assert dot.BYTE_DOT == "sdot"
    dot.call_llvm = sdot
