"""The instructions that the tile compiles to."""

import os
import platform
import sys

import pytest

from tests.support.processes import CHECKOUT, run

PROGRAM = """
from camshaft.workers.backends.cpu.codegen import formats, native, tile

machine = native._host_machine()
machine.emit_object = lambda module: machine.emit_assembly(module).encode()
constants = formats.BY_NAME["int16 pairs"], tile.Unpacking.NONE
function = native.Function(tile.emit_multiply, constants, len(tile.Arguments._fields))
print(native.emit_object([function], machine).decode())
"""


@pytest.mark.skipif(platform.machine() != "x86_64", reason="numba compiles only for its own kind")
def test_int16_products_are_one_instruction_on_intel():
    """Left to itself, LLVM splits most of them there, which halves their rate. Nothing is run."""
    features = "+avx2,+fma,+avx512f,+avx512bw,+avx512vl,+avx512vnni"
    target = {"NUMBA_CPU_NAME": "icelake-server", "NUMBA_CPU_FEATURES": features}
    done = run(sys.executable, "-c", PROGRAM, env=os.environ | target, cwd=CHECKOUT)
    assert "vpdpwssd" in done.stdout and "vpmaddwd" not in done.stdout, done.stderr
