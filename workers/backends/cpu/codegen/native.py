"""Compiles functions that are written wholly in LLVM IR, for kernels to call by address.

numba compiles one kernel for all that any program may hold. Code that has many variants, of which
a model needs few, is compiled here instead. Every argument is a 64-bit integer.
"""

import hashlib
from collections.abc import Callable
from typing import Any, NamedTuple

import numba
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from camshaft.workers.backends.cpu.codegen.host import FEATURES
from camshaft.workers.backends.cpu.codegen.kernel_cache import cached_bytes
from camshaft.workers.backends.cpu.codegen.simd import I64

_engines: list[Any] = []  # each owns the memory that its code is in


class Function(NamedTuple):
    emit: Callable[..., None]  # takes the builder, the constants, and then the arguments
    constants: tuple[Any, ...]
    arguments: int


def compile_functions(key: str, functions: list[Function]) -> list[int]:
    """Compile the functions and return their addresses. `key` identifies the list in the cache."""
    name = "native-" + hashlib.sha256(key.encode()).hexdigest()[:16]
    code = cached_bytes(name, lambda: emit_object(functions, _host_machine()))
    engine = binding.create_mcjit_compiler(binding.parse_assembly(""), _host_machine())
    engine.add_object_file(binding.ObjectFileRef.from_data(code))
    engine.finalize_object()
    _engines.append(engine)
    return [engine.get_function_address(f"function_{n}") for n in range(len(functions))]


def emit_object(functions: list[Function], machine: Any) -> bytes:
    module = ir.Module()
    module.triple = machine.triple
    for index, (emit, constants, arguments) in enumerate(functions):
        kind = ir.FunctionType(ir.VoidType(), [I64] * arguments)
        function = ir.Function(module, kind, f"function_{index}")
        function.attributes.add("nounwind")
        builder = ir.IRBuilder(function.append_basic_block("entry"))
        emit(builder, *constants, *function.args)
        builder.ret_void()
    parsed = binding.parse_assembly(str(module))
    parsed.verify()
    passes = binding.create_pass_builder(machine, binding.create_pipeline_tuning_options(1))
    passes.getModulePassManager().run(parsed, passes)
    return bytes(machine.emit_object(parsed))


def _host_machine() -> Any:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    binding.initialize_native_asmparser()
    cpu = numba.config.CPU_NAME or binding.get_host_cpu_name()
    target = binding.Target.from_default_triple()
    return target.create_target_machine(cpu, FEATURES, opt=3, reloc="pic", codemodel="small")


@intrinsic  # type: ignore[untyped-decorator]
def call_native(typing_context: Any, *kinds: Any) -> Any:
    """In a kernel, `call_native(address, *arguments)` calls a function that was compiled here."""

    def generate(context: Any, builder: Any, call: Any, packed: Any) -> Any:
        given = zip(cgutils.unpack_tuple(builder, packed[0]), call.args[0], strict=True)
        address, *values = (
            builder.ptrtoint(value, I64)
            if isinstance(kind, types.CPointer)
            else context.cast(builder, value, kind, types.int64)
            for value, kind in given
        )
        kind = ir.FunctionType(ir.VoidType(), [I64] * len(values))
        builder.call(builder.inttoptr(address, kind.as_pointer()), values)
        return context.get_dummy_value()

    return types.none(types.StarArgTuple.from_types(kinds)), generate


def at(builder: Any, start: Any, *offsets: int | tuple[Any, int]) -> Any:
    """Return a pointer to `start` plus the offsets, each of which is bytes or (count, size)."""
    convert = builder.inttoptr if start.type == I64 else builder.bitcast
    place = convert(start, cgutils.voidptr_t)
    for offset in offsets:
        size = I64(offset) if isinstance(offset, int) else builder.mul(offset[0], I64(offset[1]))
        place = builder.gep(place, [size])
    return place


def load_at(builder: Any, place: Any, kind: Any) -> Any:
    return builder.load(builder.bitcast(place, kind.as_pointer()), align=1, typ=kind)


def store_at(builder: Any, place: Any, value: Any) -> None:
    builder.store(value, builder.bitcast(place, value.type.as_pointer()), align=1)
