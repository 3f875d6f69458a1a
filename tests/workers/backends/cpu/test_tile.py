"""The instructions that the tile compiles to."""

import os
import platform
import sys

import pytest

from tests.support.processes import CHECKOUT, run

PROGRAM = """
import numba
from camshaft.workers.backends.cpu.codegen import tile
from camshaft.workers.backends.cpu.codegen.simd import floats

@numba.njit((numba.int64,))
def multiply(n):
    p = floats(n)
    tile.multiply_int16_pairs(6, n, (p, n), (p, p, n, n), (p, n), ((p, p, p, p), n, n))

print(*multiply.inspect_asm().values())
"""


@pytest.mark.skipif(platform.machine() != "x86_64", reason="numba compiles only for its own kind")
def test_int16_products_are_one_instruction_on_intel():
    """Left to itself, LLVM splits most of them there, which halves their rate. Nothing is run."""
    features = "+avx2,+fma,+avx512f,+avx512bw,+avx512vl,+avx512vnni"
    target = {"NUMBA_CPU_NAME": "icelake-server", "NUMBA_CPU_FEATURES": features}
    done = run(sys.executable, "-c", PROGRAM, env=os.environ | target, cwd=CHECKOUT)
    assert "vpdpwssd" in done.stdout and "vpmaddwd" not in done.stdout, done.stderr
