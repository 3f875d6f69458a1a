"""The dot product of quantized weights and activations, in each CPU's own instructions.

Every variant gives the exact integer, so results are the same on all of them. Each takes a vector
of weights, with a quad in each lane, and one quad of activations repeated in every lane.
"""

from typing import Any

from llvmlite import ir

from camshaft.workers.backends.cpu.codegen.host import BYTE_DOT, LANES
from camshaft.workers.backends.cpu.codegen.simd import (
    BYTES,
    INTS,
    SHORTS,
    call_llvm,
    call_x86,
    pick,
)
from camshaft.workers.backends.cpu.quantized.layout import Layout


class Dot:
    """The dot product in plain IR, for any CPU. Vectors are typed `INTS`, whatever they hold."""

    sums_are_pairs = False  # a lane holds two 16-bit sums, of a quad's first and second half
    spare_registers = 0  # that `add` needs

    def __init__(self, builder: Any) -> None:
        self.builder = builder

    def prepare(self, weights: Any) -> Any:
        """Convert a vector of weights to the form that `add` takes, once for all rows."""
        return weights

    def add(self, sums: Any, weights: Any, quad: Any) -> Any:
        builder = self.builder
        wide = ir.VectorType(ir.IntType(32), 4 * LANES)
        products = builder.mul(
            builder.zext(builder.bitcast(weights, BYTES), wide),
            builder.sext(builder.bitcast(quad, BYTES), wide),
        )
        for byte in range(4):
            sums = builder.add(sums, pick(builder, products, range(byte, wide.count, 4)))
        return sums

    def finish(self, sums: Any) -> Any:
        return sums


class VnniDot(Dot):
    def add(self, sums: Any, weights: Any, quad: Any) -> Any:
        name = f"llvm.x86.avx512.vpdpbusd.{32 * LANES}"  # at 256 bits, AVX-VNNI's too
        return call_llvm(self.builder, name, INTS, sums, weights, quad)


class ArmDot(Dot):
    def add(self, sums: Any, weights: Any, quad: Any) -> Any:
        builder = self.builder
        halves = []
        operands = [builder.bitcast(vector, BYTES) for vector in (weights, quad)]
        for first in (0, 4):  # a vector is two registers
            total = pick(builder, sums, range(first, first + 4))
            parts = [pick(builder, each, range(4 * first, 4 * first + 16)) for each in operands]
            name = "llvm.aarch64.neon.sdot.v4i32.v16i8"
            halves.append(call_llvm(builder, name, total.type, total, *parts))
        return pick(builder, halves[0], range(LANES), halves[1])


class PairwiseDot(Dot):
    """AVX2 multiplies bytes into 16-bit sums of pairs, and they stay 16 bits for a whole group.

    They may wrap around on the way. The end result fits, because it includes the zero point's
    term: 16 products of at most 16 * 127, or with groups of 16, 8 products of at most 32 * 127.
    """

    sums_are_pairs = True

    def add(self, sums: Any, weights: Any, quad: Any) -> Any:
        builder = self.builder
        pairs = self._multiply(builder.bitcast(weights, BYTES), builder.bitcast(quad, BYTES))
        return builder.bitcast(builder.add(builder.bitcast(sums, SHORTS), pairs), INTS)

    def finish(self, sums: Any) -> Any:
        ones = SHORTS([1] * SHORTS.count)
        return call_x86(self.builder, "pmadd.wd", INTS, self.builder.bitcast(sums, SHORTS), ones)

    def _multiply(self, unsigned: Any, signed: Any) -> Any:
        return call_x86(self.builder, "pmadd.ub.sw", SHORTS, unsigned, signed)


class SignedPairwiseDot(PairwiseDot):
    """Multiplies 8-bit weights on AVX2, where a pair of unsigned ones would saturate 16 bits.

    Each weight's sign moves to its activation, and every pair is widened at once.
    """

    sums_are_pairs = False
    spare_registers = 3

    def prepare(self, weights: Any) -> Any:
        signed = self.builder.bitcast(weights, BYTES)
        name = f"llvm.abs.v{BYTES.count}i8"
        return signed, call_llvm(self.builder, name, BYTES, signed, ir.IntType(1)(0))

    def add(self, sums: Any, weights: Any, quad: Any) -> Any:
        builder = self.builder
        signed, magnitudes = weights
        quad = builder.bitcast(quad, BYTES)
        if LANES == 8:
            quad = call_llvm(builder, "llvm.x86.avx2.psign.b", BYTES, quad, signed)
        else:  # AVX-512 has masks instead
            is_negative = builder.icmp_signed("<", signed, BYTES(None))
            quad = builder.select(is_negative, builder.sub(BYTES(None), quad), quad)
        return builder.add(sums, super().finish(self._multiply(magnitudes, quad)))

    def finish(self, sums: Any) -> Any:
        return sums


def choose_dot(layout: Layout) -> type[Dot]:
    if BYTE_DOT == "pairs":
        return SignedPairwiseDot if layout.is_full_range else PairwiseDot
    return {"vnni": VnniDot, "sdot": ArmDot, "plain": Dot}[BYTE_DOT]
