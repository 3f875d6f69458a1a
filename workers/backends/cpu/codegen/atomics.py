"""Atomic counters and spin-waiting for numba kernels. A counter is given by its address."""

import platform
from typing import Any

from llvmlite import ir
from numba import types

from camshaft.workers.backends.cpu.codegen.simd import I32, I64, call_llvm, instruction


@instruction(types.int64(types.int64, types.int64))
def fetch_add(builder: Any, address: Any, amount: Any) -> Any:
    return builder.atomic_rmw("add", builder.inttoptr(address, I64.as_pointer()), amount, "acq_rel")


@instruction(types.int64(types.int64))
def load_acquire(builder: Any, address: Any) -> Any:
    return builder.load_atomic(builder.inttoptr(address, I64.as_pointer()), "acquire", 8, typ=I64)


@instruction(types.none())
def spin_hint(builder: Any) -> None:
    if platform.machine() == "x86_64":
        call_llvm(builder, "llvm.x86.sse2.pause", ir.VoidType())
    elif platform.machine() == "aarch64":
        call_llvm(builder, "llvm.aarch64.hint", ir.VoidType(), I32(1))  # yield


@instruction(types.none())
def yield_core(builder: Any) -> None:
    call_llvm(builder, "sched_yield", I32)
