"""The functions that linear layers apply to their outputs, as LLVM IR and for numba kernels."""

from typing import Any

from camshaft.workers.backends.cpu.codegen.jit import instruction
from camshaft.workers.backends.cpu.codegen.simd import constant, emit_exp, emit_multiply_add

# GELU is x * sigmoid(x * P(x**2)) to within 7e-8. These are P's coefficients, from the highest.
_GELU_SERIES = (
    *(3.61872828e-09, -2.6729381e-07, 7.94622759e-06, -1.10555892e-04),
    *(-6.59094938e-05, 7.26678227e-02, 1.59576899),
)


def _emit_gate(builder: Any, x: Any, factor: Any) -> Any:
    """Emit x * sigmoid(-x * factor)."""
    return builder.fdiv(x, builder.fadd(constant(1), emit_exp(builder, builder.fmul(x, factor))))


def emit_gelu(builder: Any, x: Any) -> Any:
    square = builder.fmul(x, x)
    series = constant(-_GELU_SERIES[0])
    for coefficient in _GELU_SERIES[1:]:
        series = emit_multiply_add(builder, series, square, constant(-coefficient))
    return _emit_gate(builder, x, series)


def emit_swish(builder: Any, x: Any, slope: Any, cubic: Any) -> Any:
    """Emit x * sigmoid(slope * x + cubic * x**3): SiLU, or an approximation of GELU."""
    curve = builder.fmul(builder.fmul(cubic, x), x)
    return _emit_gate(builder, x, builder.fsub(builder.fneg(slope), curve))


def emit_soft_cap(builder: Any, x: Any, cap: Any, two_over_cap: Any) -> Any:
    """Emit cap * tanh(x / cap). An infinity becomes NaN, so that the sampler still notices it."""
    grown = emit_exp(builder, builder.fmul(x, two_over_cap))
    tanh = builder.fdiv(builder.fsub(grown, constant(1)), builder.fadd(grown, constant(1)))
    return builder.fadd(builder.fmul(cap, tanh), builder.fsub(x, x))


def emit_at_most(builder: Any, x: Any, limit: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", x, limit), limit, x)  # a NaN comes through


def emit_limited_up(builder: Any, x: Any, limit: Any) -> Any:
    """Emit clamp(x, -limit, limit) + 1."""
    negated = emit_at_most(builder, builder.fneg(emit_at_most(builder, x, limit)), limit)
    return builder.fsub(constant(1), negated)


at_most = instruction("vector(vector, vector)")(emit_at_most)
limited_up = instruction("vector(vector, vector)")(emit_limited_up)
gelu = instruction("vector(vector)")(emit_gelu)
swish = instruction("vector(vector, vector, vector)")(emit_swish)
soft_cap = instruction("vector(vector, vector, vector)")(emit_soft_cap)
