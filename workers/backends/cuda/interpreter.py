"""Patches Triton's interpreter, which is how this back end is tested where there is no GPU."""

import dataclasses
from functools import cache
from typing import Any

import ml_dtypes
import numpy as np
import triton


@cache
def patch_interpreter() -> None:
    if not triton.knobs.runtime.interpret:
        return
    from triton.runtime import interpreter

    _compute_in_bfloat16(interpreter)
    _make_dot_batch_invariant(interpreter)
    _skip_idle_work(interpreter)
    if triton.__version__.startswith("3.6."):
        _let_tensors_bound_loops(interpreter)


def _values(handle: Any) -> Any:
    return handle.data.view(ml_dtypes.bfloat16) if handle.dtype.scalar.is_bf16() else handle.data


def _compute_in_bfloat16(interpreter: Any) -> None:
    """Convert and compute bfloat16 as a GPU does.

    The interpreter keeps its bits as integers. It would truncate instead of rounding to the
    nearest, and do arithmetic on those integers.
    """
    builder = interpreter.InterpreterBuilder
    cast = builder.cast_impl
    binary_op = builder.binary_op

    def to_handle(values: Any, kind: Any) -> Any:
        if kind.is_bf16():
            return interpreter.TensorHandle(values.astype(ml_dtypes.bfloat16).view(np.uint16), kind)
        return interpreter.TensorHandle(values.astype(interpreter._get_np_dtype(kind)), kind)

    def cast_rounding(self: Any, source: Any, target_type: Any) -> Any:
        if source.dtype.scalar.is_bf16() or target_type.scalar.is_bf16():
            return to_handle(_values(source), target_type.scalar)
        return cast(self, source, target_type)

    def binary_op_on_values(self: Any, left: Any, right: Any, op: Any) -> Any:
        if not left.dtype.scalar.is_bf16():
            return binary_op(self, left, right, op)
        result = op(_values(left), _values(right))
        if result.dtype == np.bool_:
            return interpreter.TensorHandle(result, triton.language.int1)
        return to_handle(result, left.dtype.scalar)

    builder.cast_impl = cast_rounding
    builder.binary_op = binary_op_on_values
    builder.get_bf16 = lambda self, value: to_handle(np.array([value]), triton.language.bfloat16)


def _make_dot_batch_invariant(interpreter: Any) -> None:
    """Make `tl.dot` sum every row in the same order, as a GPU does.

    The interpreter uses OpenBLAS, whose order on AVX2 depends on the row's place in the tile.
    `einsum` uses no BLAS.
    """

    def create_dot(builder: Any, left: Any, right: Any, sums: Any, *precision: Any) -> Any:
        operands = (np.ascontiguousarray(_values(each), sums.data.dtype) for each in (left, right))
        products = np.einsum("ik,kj->ij", *operands)
        return interpreter.TensorHandle(products + sums.data, sums.dtype.scalar)

    interpreter.InterpreterBuilder.create_dot = create_dot


def _skip_idle_work(interpreter: Any) -> None:
    """Skip two things that take nearly half of the interpreter's time and change nothing.

    One is a check for integer overflow, whose result is dropped unless debugging is on. The other
    is patching Triton's language for every call within a kernel, when once per launch would do.
    """
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)
    patch_language = interpreter._patch_lang
    launch = interpreter.GridExecutor.__call__
    patched_modules: set[str] = set()

    def patch_once(function: Any) -> Any:
        if function.__module__ in patched_modules:
            return None  # only a launch uses the result, and its call is the first
        patched_modules.add(function.__module__)
        return patch_language(function)

    def launch_afresh(*arguments: Any, **keywords: Any) -> Any:
        patched_modules.clear()  # the last launch undid its patches
        with np.errstate(all="ignore"):  # a GPU overflows, and computes with NaN, in silence
            return launch(*arguments, **keywords)

    interpreter._patch_lang = patch_once
    interpreter.GridExecutor.__call__ = launch_afresh


def _let_tensors_bound_loops(interpreter: Any) -> None:
    """Replace the interpreter's `int()` of a one-element array, which numpy refuses since 2.4."""
    patch_tensor = interpreter._patch_lang_tensor

    def patch_with_index(tensor: Any, scope: Any) -> None:
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patch_with_index
