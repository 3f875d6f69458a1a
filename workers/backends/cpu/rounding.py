"""Rounds matrices of floats to integers as they load."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numba import types
from numpy.typing import NDArray

from camshaft.protocol.gguf_tensors import GGUF_SCHEMES
from camshaft.workers.backends.cpu.codegen.kernel_cache import compile_entry
from camshaft.workers.backends.cpu.codegen.simd import floats
from camshaft.workers.backends.cpu.kernels.rowwise import round_to_int16
from camshaft.workers.backends.cpu.quantized.layout import BLOCK
from camshaft.workers.weights.gguf_files import DECODERS
from camshaft.workers.weights.matrices import Quantized, Weight

_VALUES_AT_ONCE = 1 << 16  # as float32, they stay in the L2 cache
# `quantization="int8"` makes Q8_0, but with scales that have the range of a float32.
_INT8 = GGUF_SCHEMES["Q8_0"]._replace(scale_type="bfloat16")
_FLOAT_ROWS = types.float32[:, ::1]


def to_int16(weight: Weight) -> tuple[NDArray[np.int16], NDArray[np.float32]]:
    """Return the integers, padded to a multiple of 32 inputs, and each output's scale."""
    round_rows = compile_entry(_round_rows, _FLOAT_ROWS, types.int16[:, ::1], types.float32[::1])
    rounded = np.empty((len(weight), _padded_inputs(weight)), np.int16)
    scales = np.empty(len(weight), np.float32)
    for rows, values in _in_float32(weight):
        round_rows(values, rounded[rows], scales[rows])
    return rounded, scales


def to_int8(weight: Weight) -> Quantized:
    """Quantize to GGUF blocks like those of Q8_0: a bfloat16 scale, and then 32 bytes."""
    round_blocks = compile_entry(_round_blocks, _FLOAT_ROWS, types.uint8[:, ::1])
    blocks = np.empty((len(weight), _padded_inputs(weight) // BLOCK, 2 + BLOCK), np.uint8)
    for rows, values in _in_float32(weight):
        round_blocks(values.reshape(-1, BLOCK), blocks[rows].reshape(-1, 2 + BLOCK))
    return Quantized(_INT8, blocks, DECODERS["Q8_0"], range(weight.shape[1]))


def _padded_inputs(weight: Weight) -> int:
    return int(weight.shape[1] + -weight.shape[1] % BLOCK)


def _in_float32(weight: Weight) -> Iterator[tuple[slice, NDArray[np.float32]]]:
    width = _padded_inputs(weight)
    buffer = np.zeros((max(_VALUES_AT_ONCE // width, 1), width), np.float32)
    for first in range(0, len(weight), len(buffer)):
        part = weight[rows := slice(first, first + len(buffer))]
        buffer[: len(part), : weight.shape[1]] = part
        yield rows, buffer[: len(part)]


def _round_rows(values: Any, rounded: Any, scales: Any) -> None:
    for row in range(len(values)):
        source = floats(values[row].ctypes.data)
        target = floats(rounded[row].ctypes.data)
        scales[row] = round_to_int16(source, values.shape[1], target)


def _round_blocks(values: Any, blocks: Any) -> None:
    bits = values.view(np.int32)
    for index in range(len(values)):
        peak = np.int32(1 << 27)  # tiny. Magnitudes are compared as integers, so a NaN wins
        for k in range(BLOCK):
            peak = max(peak, np.int32(bits[index, k] & 0x7FFFFFFF))
        exact = np.float32(np.int32(peak).view(np.float32) / np.float32(127))
        scale = min(int(exact.view(np.int32)) + 0xFFFF >> 16, 0x7FFF)  # up, so that the peak fits
        blocks[index, 0], blocks[index, 1] = scale & 255, scale >> 8
        inverse = np.float32(1) / np.int32(scale << 16).view(np.float32)
        for k in range(BLOCK):
            blocks[index, 2 + k] = np.int32(np.rint(values[index, k] * inverse))
