"""Rounds matrices of floats to integers as they load."""

from collections.abc import Callable, Iterator
from typing import Annotated, NamedTuple

import numpy as np
from numpy.typing import NDArray

from camshaft.protocol.gguf_tensors import GGUF_SCHEMES
from camshaft.workers.backends.cpu.codegen import compact
from camshaft.workers.backends.cpu.codegen.entries import Array, Entry
from camshaft.workers.backends.cpu.codegen.simd import floats
from camshaft.workers.backends.cpu.kernels.rowwise import round_by_power_of_two, round_to_int16
from camshaft.workers.backends.cpu.quantized.layout import BLOCK
from camshaft.workers.weights.gguf_blocks import DECODERS
from camshaft.workers.weights.matrices import Quantized, Weight

InParallel = Callable[[Callable[[slice], None], int], None]

_VALUES_AT_ONCE = 1 << 17  # as float32, they stay in the L2 cache
# `quantization="int8"` makes Q8_0, but with scales that have the range of a float32.
_INT8 = GGUF_SCHEMES["Q8_0"]._replace(scale_type="bfloat16")


class _Rows(NamedTuple):
    values: Annotated[Array, np.float32, 2]
    rounded: Annotated[Array, np.int16, 2]
    scales: Annotated[Array, np.float32, 1]


class _Blocks(NamedTuple):
    values: Annotated[Array, np.float32, 2]
    rounded: Annotated[Array, np.uint8, 2]


def to_int16(
    weight: Weight, in_parallel: InParallel, is_compact: bool
) -> tuple[Array, NDArray[np.float32]]:
    """Return the integers, padded to a multiple of 32 inputs, and each output's scale."""
    rounded = np.empty((len(weight), _padded_inputs(weight)), np.int16)
    scales = np.empty(len(weight), np.float32)

    def round_some(some: slice) -> None:
        for rows, values in _in_float32(weight[some]):
            _round_rows(_Rows(values, rounded[some][rows], scales[some][rows]), is_compact)

    in_parallel(round_some, len(weight))
    return rounded, scales


def to_int8(weight: Weight, in_parallel: InParallel) -> Quantized:
    """Quantize to GGUF blocks like those of Q8_0: a bfloat16 scale, and then 32 bytes."""
    blocks = np.empty((len(weight), _padded_inputs(weight) // BLOCK, 2 + BLOCK), np.uint8)

    def round_some(some: slice) -> None:
        for rows, values in _in_float32(weight[some]):
            rounded = blocks[some][rows].reshape(-1, 2 + BLOCK)
            _round_blocks(_Blocks(values.reshape(-1, BLOCK), rounded))

    in_parallel(round_some, len(weight))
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


@Entry
def _round_rows(rows: _Rows, is_compact: int) -> None:
    values, rounded, scales = rows
    for row in range(len(values)):
        source = floats(values[row].ctypes.data)
        target = floats(rounded[row].ctypes.data)
        if is_compact:
            scales[row] = round_by_power_of_two(source, values.shape[1], target, compact.LARGEST)
        else:
            scales[row] = round_to_int16(source, values.shape[1], target)


@Entry
def _round_blocks(given: _Blocks) -> None:
    values, blocks = given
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
