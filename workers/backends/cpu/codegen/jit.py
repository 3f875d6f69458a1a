"""Decorators for kernels, which leave numba unimported until something has to be compiled.

Importing numba and setting it up takes longer than all the rest of a worker's start. So a worker
only loads machine code (`entries.py`), and these objects become numba's when numba asks their type.
"""

from collections.abc import Callable
from functools import cached_property
from typing import Any, TypeAlias, TypeVar, cast

# These exist only in compiled code, where numba infers them. The names are for the reader.
Vector: TypeAlias = Any
Pointer: TypeAlias = Any
Record: TypeAlias = Any

Function = TypeVar("Function", bound=Callable[..., Any])


class _Deferred:
    def __init__(self, build: Callable[[Any], Any]) -> None:
        self._build = build

    @cached_property
    def _numba_type_(self) -> Any:
        from camshaft.workers.backends.cpu.codegen import numba_glue

        self._built = self._build(numba_glue)  # its type holds it only weakly
        return numba_glue.type_of(self._built)


def kernel(function: Function) -> Function:
    """Declare a function that only other kernels call."""
    return cast(Function, _Deferred(lambda glue: glue.jit(function)))


def instruction(signature: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Turn `emit(builder, *values)`, which writes LLVM IR, into something kernels can call.

    The signature is in numba's notation, with `vector` and `pointer` as two more types.
    """
    return lambda emit: cast(Any, _Deferred(lambda glue: glue.instruction(signature, emit)))


def intrinsic(resolve: Callable[..., Any]) -> Callable[..., Any]:
    """Like numba's `intrinsic`, for an instruction whose types depend on its arguments."""
    return cast(Callable[..., Any], _Deferred(lambda glue: glue.intrinsic(resolve)))
