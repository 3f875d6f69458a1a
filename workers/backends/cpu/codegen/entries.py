"""Kernels that Python and other machine code call: each is compiled by itself, and cached on disk.

An *entry* takes a NamedTuple of arrays and integers, its *table*, and then any further integers:

    class Rows(NamedTuple):
        values: Annotated[Array, np.float32, 2]
        factor: int

    @Entry
    def scale(rows: Rows, first: int) -> None: ...

At the first start, processes on all cores compile all entries. Later starts load their machine
code, and never import numba.
"""

import ctypes
import logging
import os
import select
import threading
from array import array
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any, TypeAlias, get_args

import msgspec
import numpy as np
from numpy.typing import NDArray

from camshaft.system.children import Child
from camshaft.system.machine import usable_cores
from camshaft.system.syscalls import memfd_create
from camshaft.workers.backends.cpu.codegen import kernel_cache, native
from camshaft.workers.backends.cpu.codegen.host import CPU_NAME, FEATURES

logger = logging.getLogger(__name__)

Array: TypeAlias = NDArray[Any]

_COMPILER = "camshaft.workers.backends.cpu.codegen.compiler"
_entries: list["Entry"] = []
_code: dict[str, bytes] = {}
_loading = threading.Lock()


class Entry:
    def __init__(self, function: Callable[..., None]) -> None:
        self.function = function
        self.name = f"{function.__module__}.{function.__name__}"
        self._integers = function.__code__.co_argcount - 1
        _entries.append(self)

    @cached_property
    def address(self) -> int:
        with _loading:
            if self.name not in _code:
                _find_or_compile([each.name for each in _entries if each.name not in _code])
            [address] = native.load(_code[self.name], functions=1)
        return address

    def __call__(self, table: tuple[Any, ...], *integers: int) -> None:
        """Run it, without the GIL."""
        words = flatten(table)
        self.call_flattened(words.buffer_info()[0], *integers)

    @cached_property
    def call_flattened(self) -> Callable[..., None]:
        return ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * (1 + self._integers))(self.address)

    def compile(self) -> bytes:
        from camshaft.workers.backends.cpu.codegen import numba_glue

        table = next(iter(self.function.__annotations__.values()))
        example = table(*map(_example_of, table.__annotations__.values()))
        return native.emit_entry(numba_glue.compile_to_ir(self.function, example, self._integers))


def flatten(table: tuple[Any, ...]) -> "array[int]":
    """Lay a table out as numba passes it. Its arrays must be contiguous, and outlive the call."""
    words = array("q")
    for value in table:
        if isinstance(value, np.ndarray):
            assert value.flags.c_contiguous
            address = value.ctypes.data
            words.extend((0, 0, value.size, value.itemsize, address, *value.shape, *value.strides))
        else:
            words.append(value)
    return words


def _example_of(annotation: Any) -> Any:
    if annotation is int:
        return 0
    _, dtype, dimensions = get_args(annotation)
    return np.zeros((1,) * dimensions, dtype)


def _find_or_compile(names: list[str]) -> None:
    with kernel_cache.locked():  # other workers wait, and then find the code
        _code.update((name, code) for name in names if (code := kernel_cache.read(name)))
        if not (missing := [name for name in names if name not in _code]):
            return
        logger.warning("Compiling kernels for this CPU. Later starts will skip this.")
        for done, (name, code) in enumerate(_compile_on_all_cores(missing), 1):
            _code[name] = code
            kernel_cache.write(name, code)
            logger.warning("Compiled %d of %d.", done, len(missing))


class Orders(msgspec.Struct):
    """What a compiler is told. It takes indexes from one pipe, and returns them by another."""

    cpu_name: str
    features: str
    names: list[str]
    outputs: list[int]  # a file for each name
    to_do: int
    done: int


def _compile_on_all_cores(names: list[str]) -> Iterator[tuple[str, bytes]]:
    to_do, filling = os.pipe()
    os.write(filling, bytes(reversed(range(len(names)))))  # the largest are imported last
    os.close(filling)
    finished, done = os.pipe()
    outputs = [memfd_create("camshaft-kernel") for _ in names]
    argument = msgspec.json.encode(Orders(CPU_NAME, FEATURES, names, outputs, to_do, done)).decode()
    shared = [to_do, done, *outputs]
    count = min(usable_cores(), len(names))
    compilers = [Child("kernel compiler", _COMPILER, argument, shared) for _ in range(count)]
    lifelines = {compiler.lifeline.fileno(): compiler for compiler in compilers}
    try:
        for _ in names:
            readable, _, _ = select.select([finished, *lifelines], [], [])
            if finished not in readable:
                raise lifelines[readable[0]].cause_of_death()
            [index] = os.read(finished, 1)
            yield names[index], os.pread(outputs[index], os.fstat(outputs[index]).st_size, 0)
    finally:
        for compiler in compilers:
            compiler.stop()
        for descriptor in (finished, *shared):
            os.close(descriptor)
