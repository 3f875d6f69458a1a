"""Mends Triton's interpreter, which is how this back end is tested where there is no GPU."""

import dataclasses
from functools import cache
from typing import Any

import numpy as np
import triton


@cache
def mend_interpreter() -> None:
    if not triton.knobs.runtime.interpret:
        return
    from triton.runtime import interpreter

    _treat_rows_alike(interpreter)
    _skip_idle_work(interpreter)
    if triton.__version__.startswith("3.6."):
        _let_tensors_bound_loops(interpreter)


def _treat_rows_alike(interpreter: Any) -> None:
    """Its `tl.dot` uses OpenBLAS, which on AVX2 sums a row in an order that depends on the row's
    place in the tile. A GPU's instructions don't. `einsum` uses no BLAS.
    """

    def create_dot(builder: Any, left: Any, right: Any, sums: Any, *precision: Any) -> Any:
        operands = (np.ascontiguousarray(each.data, sums.data.dtype) for each in (left, right))
        products = np.einsum("ik,kj->ij", *operands)
        return interpreter.TensorHandle(products + sums.data, sums.dtype.scalar)

    interpreter.InterpreterBuilder.create_dot = create_dot


def _skip_idle_work(interpreter: Any) -> None:
    """Nearly half of its time goes on two things that change nothing.

    It checks integers for overflow, and then drops the result unless it is debugging. And it
    patches Triton's language again for every call within a kernel, when once in a launch would do.
    """
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)
    patch_language, launch = interpreter._patch_lang, interpreter.GridExecutor.__call__
    patched_modules: set[str] = set()

    def patch_once(function: Any) -> Any:
        if function.__module__ in patched_modules:
            return None  # only a launch uses the result, and its call is the first
        patched_modules.add(function.__module__)
        return patch_language(function)

    def launch_afresh(*arguments: Any, **keywords: Any) -> Any:
        patched_modules.clear()  # the last launch undid its patches
        return launch(*arguments, **keywords)

    interpreter._patch_lang = patch_once
    interpreter.GridExecutor.__call__ = launch_afresh


def _let_tensors_bound_loops(interpreter: Any) -> None:
    """It calls `int` on an array of one element to run a loop, which numpy refuses since 2.4."""
    patch_tensor = interpreter._patch_lang_tensor

    def patch_and_mend(tensor: Any, scope: Any) -> None:
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patch_and_mend
