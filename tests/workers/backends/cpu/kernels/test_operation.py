"""A kernel sees the header and the arguments that were encoded, and no other kind's fields."""

from typing import NamedTuple

import numba
import numpy as np
import pytest

from camshaft.workers.backends.cpu.kernels.operation import OPERATION, Header, encode, view

HEADER = Header(*range(10))


class Inner(NamedTuple):
    address: int
    factor: float


class Outer(NamedTuple):
    is_set: bool
    inner: Inner
    last: int


def make_program(*all_arguments):
    rows = bytearray().join(encode(HEADER, arguments) for arguments in all_arguments)
    return np.frombuffer(rows, OPERATION)


def test_a_view_reads_the_header_and_nested_arguments_in_place():
    @numba.njit
    def read(program):
        op = view(program[1], Outer)
        program[1].rows = 99
        return op.source, op.rows, op.is_set, op.inner.address, op.inner.factor, op.last

    program = make_program(Inner(1, 2.0), Outer(True, Inner(2**47 + 1, 0.1), -3))
    assert read(program) == (HEADER.source, 99, 1, 2**47 + 1, 0.1, -3)


def test_reading_the_field_of_another_kind_does_not_compile():
    read = numba.njit(lambda program: view(program[0], Inner).last)
    with pytest.raises(KeyError, match="last"):  # as numba reports it
        read(make_program(Inner(1, 2.0)))


def test_arguments_that_overflow_a_row_are_refused():
    count = OPERATION.itemsize // 8 - len(HEADER) + 1
    too_many = NamedTuple("TooMany", [(f"field{n}", int) for n in range(count)])
    with pytest.raises(AssertionError, match="too many fields"):
        encode(HEADER, too_many(*range(count)))
