"""Atomic counters and spin-waiting for numba kernels. A counter is given by its address."""

import platform
import time
from collections.abc import Callable
from typing import Any

from llvmlite import ir

from camshaft.workers.backends.cpu.codegen.jit import instruction
from camshaft.workers.backends.cpu.codegen.simd import I32, I64, call_llvm


@instruction("int64(int64, int64)")
def fetch_add(builder: Any, address: Any, amount: Any) -> Any:
    return builder.atomic_rmw("add", builder.inttoptr(address, I64.as_pointer()), amount, "acq_rel")


@instruction("int64(int64)")
def load_acquire(builder: Any, address: Any) -> Any:
    return builder.load_atomic(builder.inttoptr(address, I64.as_pointer()), "acquire", 8, typ=I64)


@instruction("none(int64, int64)")
def store_release(builder: Any, address: Any, value: Any) -> None:
    builder.store_atomic(value, builder.inttoptr(address, I64.as_pointer()), "release", 8)


def _futex(operation: int) -> Callable[..., None]:
    number = 202 if platform.machine() == "x86_64" else 98

    @instruction("none(int64, int64)")
    def call(builder: Any, address: Any, value: Any) -> None:
        call_llvm(builder, "syscall", I64, I64(number), address, I64(operation), value, I64(0))

    return call


futex_wait = _futex(128)  # sleeps, unless the 32 bits at the address differ from the value
futex_wake = _futex(129)  # wakes up to so many threads


@instruction("none()")
def spin_hint(builder: Any) -> None:
    if platform.machine() == "x86_64":
        call_llvm(builder, "llvm.x86.sse2.pause", ir.VoidType())
    elif platform.machine() == "aarch64":
        call_llvm(builder, "llvm.aarch64.hint", ir.VoidType(), I32(1))  # yield


@instruction("none()")
def yield_core(builder: Any) -> None:
    call_llvm(builder, "sched_yield", I32)


@instruction("int64()")
def monotonic_ns(builder: Any) -> Any:
    with builder.goto_entry_block():
        now = builder.alloca(I64, 2)
    call_llvm(builder, "clock_gettime", I32, I32(time.CLOCK_MONOTONIC), builder.ptrtoint(now, I64))
    seconds, nanoseconds = (builder.load(builder.gep(now, [I64(n)])) for n in range(2))
    return builder.add(builder.mul(seconds, I64(10**9)), nanoseconds)
