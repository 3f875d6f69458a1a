"""Teaches numba vectors and pointers, and makes it compile entries. Only compiling imports this."""

import operator
from collections.abc import Callable
from typing import Any

import numba
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic, models, overload, register_model

from camshaft.workers.backends.cpu.codegen.host import LANES

# No reference counts, which threads would fight over, and no checks for division by zero.
jit = numba.njit(
    _nrt=False, error_model="numpy", no_cfunc_wrapper=True, no_cpython_wrapper=True, nogil=True
)


class _VectorType(types.Type):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__("vector")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, ir.VectorType(ir.FloatType(), LANES))


VECTOR = _VectorType()
POINTER = types.CPointer(types.float32)


def type_of(function: Any) -> Any:
    cpu_target.typing_context.refresh()
    return cpu_target.typing_context.resolve_value_type(function)


def instruction(text: str, emit: Callable[..., Any]) -> Any:
    signature = eval(text, vars(types) | {"vector": VECTOR, "pointer": POINTER})  # as numba does

    def generate(context: Any, builder: Any, call: Any, packed: Any) -> Any:
        given = zip(cgutils.unpack_tuple(builder, packed[0]), call.args[0], strict=True)
        values = [
            context.cast(builder, value, kind, wanted)
            for (value, kind), wanted in zip(given, signature.args, strict=True)
        ]
        result = emit(builder, *values)
        return context.get_dummy_value() if result is None else result

    def resolve(typing_context: Any, *kinds: Any) -> Any:
        return signature.return_type(types.StarArgTuple.from_types(kinds)), generate

    resolve.__name__ = emit.__name__
    return intrinsic(resolve)


def _define_operator(symbol: Any, emit: Callable[..., Any]) -> None:
    apply = instruction("vector(vector, vector)", emit)

    @overload(symbol, strict=False)  # type: ignore[untyped-decorator]
    def on_vectors(left: Any, right: Any) -> Any:
        return (lambda left, right: apply(left, right)) if left == right == VECTOR else None


_define_operator(operator.add, ir.IRBuilder.fadd)
_define_operator(operator.sub, ir.IRBuilder.fsub)
_define_operator(operator.mul, ir.IRBuilder.fmul)
_define_operator(operator.truediv, ir.IRBuilder.fdiv)

_advance = instruction("pointer(pointer, int64)", lambda builder, start, n: builder.gep(start, [n]))


@overload(operator.add, strict=False)  # type: ignore[untyped-decorator]
def _add_to_pointer(pointer: Any, count: Any) -> Any:
    if pointer == POINTER and isinstance(count, types.Integer):
        return lambda pointer, count: _advance(pointer, count)
    return None


def compile_to_ir(function: Callable[..., Any], example: tuple[Any, ...], words: int) -> str:
    """Return a module whose `function_0(table, *integers)` calls `function(table, *integers)`.

    The table has the types of `example`. numba passes a tuple of arrays and integers as a flat list
    of words, and the caller has laid just those out in memory.
    """
    arguments = numba.typeof(example), *[types.int64] * words
    compiled = jit(function)
    compiled.compile(arguments)
    description = compiled.overloads[arguments].fndesc
    kind = cpu_target.target_context.call_conv.get_function_type(description.restype, arguments)

    module = ir.Module()
    word = ir.IntType(64)
    outer_kind = ir.FunctionType(ir.VoidType(), [word.as_pointer(), *[word] * words])
    outer = ir.Function(module, outer_kind, "function_0")
    builder = ir.IRBuilder(outer.append_basic_block())
    table, *integers = outer.args
    result_and_error = [builder.alloca(each.pointee) for each in kind.args[:2]]
    fields = [
        builder.load(builder.bitcast(builder.gep(table, [word(index)]), each.as_pointer()))
        for index, each in enumerate(kind.args[2 : len(kind.args) - words])
    ]
    inner = ir.Function(module, kind, description.mangled_name)
    builder.call(inner, [*result_and_error, *fields, *integers])
    builder.ret_void()

    linked = binding.parse_assembly(compiled.inspect_llvm(arguments))
    linked.link_in(binding.parse_assembly(str(module)))
    return str(linked)
