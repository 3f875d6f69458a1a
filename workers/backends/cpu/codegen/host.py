"""Detects the CPU's features, and derives the kernels' sizes and instructions from them."""

import ctypes
import os
import platform
from pathlib import Path

from llvmlite import binding

_ARCH_PRCTL = 158  # the system call's number on x86-64
_ARCH_REQ_XCOMP_PERM = 0x1023
_XFEATURE_XTILEDATA = 18


def _find_features() -> str:
    """Return the CPU's features, in the form that LLVM's code generator takes.

    NUMBA_CPU_NAME and NUMBA_CPU_FEATURES select an older instruction set, for testing.
    """
    if (chosen := os.environ.get("NUMBA_CPU_FEATURES")) is not None:
        return chosen
    features: str = binding.get_host_cpu_features().flatten()
    return f"{features},+dotprod".lstrip(",") if _has_arm_dot_product() else features


def _has_arm_dot_product() -> bool:
    """Read /proc/cpuinfo, because on Linux LLVM doesn't detect this feature."""
    if platform.machine() != "aarch64":
        return False
    try:
        lines = Path("/proc/cpuinfo").read_text().splitlines()
    except OSError:
        return False
    cores = [line.split() for line in lines if line.startswith("Features")]
    return bool(cores) and all("asimddp" in core for core in cores)


def _enable_amx(features: str) -> str:
    """Ask Linux to let this process use AMX. If it refuses, return the features without AMX.

    It refuses before Linux 5.16, and if a thread's signal stack has no room for the tile registers.
    """
    if "+amx-int8" not in features:
        return features
    request = (ctypes.c_long(n) for n in (_ARCH_PRCTL, _ARCH_REQ_XCOMP_PERM, _XFEATURE_XTILEDATA))
    is_granted = ctypes.CDLL(None).syscall(*request) == 0
    return features if is_granted else features.replace("+amx", "-amx")


CPU_NAME: str = os.environ.get("NUMBA_CPU_NAME") or binding.get_host_cpu_name()
FEATURES = _enable_amx(_find_features())
_HAS = {feature[1:] for feature in FEATURES.split(",") if feature.startswith("+")}
_HAS_AVX512 = "avx512f" in _HAS
# Without the instructions, LLVM would call functions that nothing in this process defines.
CONVERTS_FLOAT16 = platform.machine() == "aarch64" or "f16c" in _HAS or _HAS_AVX512
VECTOR_IS_ONE_REGISTER = _HAS_AVX512 or "avx2" in _HAS
VECTOR_REGISTERS = 32 if _HAS_AVX512 else 16
# AVX-512's bfloat16 dot product doubles the rate of multiplication on AMD. It is unmeasured on
# Intel, so it is used only where SSE4a is there too, which only AMD has.
MULTIPLIES_BFLOAT16 = {"avx512bf16", "sse4a"} <= _HAS


def _choose_byte_dot() -> str:
    """Choose the instruction that multiplies bytes: see `quantized.dot`."""
    if ("avx512vnni" if _HAS_AVX512 else "avxvnni") in _HAS:
        return "vnni"
    if ("avx512bw" if _HAS_AVX512 else "avx2") in _HAS:
        return "pairs"
    return "sdot" if "dotprod" in _HAS else "plain"


BYTE_DOT = _choose_byte_dot()
MULTIPLIES_INT16 = BYTE_DOT in ("vnni", "pairs")  # twice as fast as float32
# It is measured only with AVX2, and AMX's kernels read plain int16.
COMPACTS_WEIGHTS = MULTIPLIES_INT16 and not _HAS_AVX512
HAS_AMX = {"amx-int8", "avx512vnni"} <= _HAS

# A tile is TILE_ROWS by two vectors, and must stay in registers with three vectors of operands:
# 27 of AVX-512's 32 registers, 15 of AVX2's 16, and 29 of NEON's 32 (two to a vector).
LANES = 16 if _HAS_AVX512 else 8
TILE_ROWS = 12 if _HAS_AVX512 else 6
TILE_WIDTH = 2 * LANES
# One iteration of a tile's loop, a *turn*, reads this many rows of its right operand, which may lie
# far apart. A core reads memory about a quarter faster from four places at once than from one.
STREAMS = 4


def padded(width: int) -> int:
    """Round a width up to whole tiles, so that no kernel needs a loop for leftover columns."""
    return -(-width // TILE_WIDTH) * TILE_WIDTH
