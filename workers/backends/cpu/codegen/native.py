"""Compiles functions that are written wholly in LLVM IR, for kernels to call by address.

numba compiles each kernel for all that any program may hold. Code that has many variants, of which
a model needs few, is compiled here instead. Every argument is a 64-bit integer.
"""

import hashlib
from collections.abc import Callable
from typing import Any, NamedTuple

from llvmlite import binding, ir

from camshaft.workers.backends.cpu.codegen import kernel_cache
from camshaft.workers.backends.cpu.codegen.host import CPU_NAME, FEATURES
from camshaft.workers.backends.cpu.codegen.jit import intrinsic
from camshaft.workers.backends.cpu.codegen.simd import BYTE_POINTER, I64

_engines: list[Any] = []  # each owns the memory that its code is in


class Function(NamedTuple):
    emit: Callable[..., None]  # takes the builder, the constants, and then the arguments
    constants: tuple[Any, ...]
    arguments: int


def compile_functions(key: str, functions: list[Function]) -> list[int]:
    """Compile the functions and return their addresses. `key` identifies the list in the cache."""
    return compile_if_possible(key, len(functions), lambda: functions)


def compile_if_possible(key: str, count: int, plan: Callable[[], list[Function]]) -> list[int]:
    """Do likewise for `count` functions that take long to plan. `plan` may find none."""
    name = "native-" + hashlib.sha256(key.encode()).hexdigest()[:16]
    if not (code := kernel_cache.read(name)):
        if not (functions := plan()):
            return []
        kernel_cache.write(name, code := emit_object(functions, _host_machine()))
    return load(code, count)


def load(code: bytes, functions: int) -> list[int]:
    """Load an object file, and return the addresses of its `function_0`, `function_1` and so on."""
    machine = _host_machine()
    engine = binding.create_mcjit_compiler(binding.parse_assembly(""), machine)
    engine.add_object_file(binding.ObjectFileRef.from_data(code))
    engine.finalize_object()
    _engines.append(engine)
    return [engine.get_function_address(f"function_{n}") for n in range(functions)]


def emit_entry(optimized_ir: str) -> bytes:
    """Turn what numba has made of an entry into an object file, without what it doesn't call."""
    module = binding.parse_assembly(optimized_ir)
    for function in module.functions:
        if not function.is_declaration and function.name != "function_0":
            function.linkage = "internal"
    machine = _host_machine()
    passes = binding.create_new_module_pass_manager()
    passes.add_global_dead_code_eliminate_pass()
    passes.run(
        module, binding.create_pass_builder(machine, binding.create_pipeline_tuning_options(1))
    )
    return bytes(machine.emit_object(module))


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
    target = binding.Target.from_default_triple()
    return target.create_target_machine(CPU_NAME, FEATURES, opt=3, reloc="pic", codemodel="small")


@intrinsic
def call_native(typing_context: Any, *kinds: Any) -> Any:
    """In a kernel, `call_native(address, *arguments)` calls a function that was compiled here."""
    from numba import types
    from numba.core import cgutils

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
    place = convert(start, BYTE_POINTER)
    for offset in offsets:
        size = I64(offset) if isinstance(offset, int) else builder.mul(offset[0], I64(offset[1]))
        place = builder.gep(place, [size])
    return place


def load_at(builder: Any, place: Any, kind: Any) -> Any:
    return builder.load(builder.bitcast(place, kind.as_pointer()), align=1, typ=kind)


def store_at(builder: Any, place: Any, value: Any) -> None:
    builder.store(value, builder.bitcast(place, value.type.as_pointer()), align=1)
