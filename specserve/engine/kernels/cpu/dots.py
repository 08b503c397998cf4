"""The products of one group of 32 codes with one row, in each processor's best instructions."""

from typing import Any

from llvmlite import ir

from specserve.engine.kernels.cpu.intrinsics import F32, I8, I16, I32, call
from specserve.engine.kernels.cpu.machine import HAS_AVX2, HAS_AVX512, HAS_SIGNED_DOT, HAS_VNNI
from specserve.engine.kernels.cpu.tile import FLOATS, HALF, WORDS, load, shuffle, splat

_BYTES, _SHORTS = ir.VectorType(I8, 4 * HALF), ir.VectorType(I16, 2 * HALF)


class ByteDot:
    """Unsigned codes times int8, four to a lane. This one is for any processor."""

    value_bytes = 1  # of a staged row

    def __init__(self, bits: int) -> None:
        self._bits = bits

    def prepare(self, builder: Any, step: Any) -> list[Any]:
        """What `total` needs of a step's codes. All rows share it."""
        return [step]

    def total(self, builder: Any, start: Any, steps: list[Any], values: Any) -> Any:
        """`start` plus the products of `steps` with the staged `values`, as float32."""
        x = [splat(builder, load(builder, I32, values, 4 * at)) for at in range(len(steps))]
        return builder.sitofp(self._add(builder, start, steps, x), FLOATS)

    def _add(self, builder: Any, total: Any, steps: list[Any], x: list[Any]) -> Any:
        def byte(words: Any, index: int, shift_right: Any) -> Any:
            return shift_right(builder.shl(words, WORDS(24 - 8 * index)), WORDS(24))

        for (codes,), values in zip(steps, x, strict=True):
            for index in range(4):
                factors = byte(codes, index, builder.lshr), byte(values, index, builder.ashr)
                total = builder.add(total, builder.mul(*factors))
        return total


class Vnni(ByteDot):
    def _add(self, builder: Any, total: Any, steps: list[Any], x: list[Any]) -> Any:
        for (codes,), values in zip(steps, x, strict=True):
            name = f"llvm.x86.avx512.vpdpbusd.{32 * HALF}"
            total = call(builder, name, WORDS, total, codes, values)
        return total


class _Narrow(ByteDot):
    """For instructions that cannot take a whole unsigned byte: it goes in as two nibbles."""

    def prepare(self, builder: Any, step: Any) -> list[Any]:
        if self._bits < 8:
            return [step]
        return [builder.and_(builder.lshr(step, WORDS(at)), WORDS(0x0F0F0F0F)) for at in (0, 4)]

    def _add(self, builder: Any, total: Any, steps: list[Any], x: list[Any]) -> Any:
        for nibble, codes in enumerate(zip(*steps, strict=True)):
            total = self._add_nibble(builder, total, list(zip(codes, x, strict=True)), 16**nibble)
        return total

    def _add_nibble(self, builder: Any, total: Any, pairs: list[Any], weight: int) -> Any:
        raise NotImplementedError


class Avx2(_Narrow):
    def _add_nibble(self, builder: Any, total: Any, pairs: list[Any], weight: int) -> Any:
        to_shorts, to_words = (
            ("avx512.pmaddubs.w.512", "avx512.pmaddw.d.512")
            if HAS_AVX512
            else ("avx2.pmadd.ub.sw", "avx2.pmadd.wd")
        )
        run = 8 if self._bits == 8 else 128 >> self._bits  # steps whose sums fit 16 bits
        for first in range(0, len(pairs), run):
            sums = _SHORTS(None)
            for pair in pairs[first : first + run]:
                operands = (builder.bitcast(each, _BYTES) for each in pair)
                sums = builder.add(sums, call(builder, f"llvm.x86.{to_shorts}", _SHORTS, *operands))
            words = call(builder, f"llvm.x86.{to_words}", WORDS, sums, _SHORTS(weight))
            total = builder.add(total, words)
        return total


class Neon(_Narrow):
    def _add_nibble(self, builder: Any, total: Any, pairs: list[Any], weight: int) -> Any:
        words, octets, quarters = ir.VectorType(I32, 4), ir.VectorType(I8, 16), []
        for lanes in ([0, 1, 2, 3], [4, 5, 6, 7]):
            sums = words(None)
            for pair in pairs:
                operands = (builder.bitcast(shuffle(builder, v, v, lanes), octets) for v in pair)
                sums = call(builder, "llvm.aarch64.neon.sdot.v4i32.v16i8", words, sums, *operands)
            quarters.append(sums)
        joined = shuffle(builder, quarters[0], quarters[1], [*range(8)])
        return builder.add(total, builder.mul(joined, WORDS(weight)))


class Float8Dot(ByteDot):
    """Codes that are float8 e4m3, times float32."""

    value_bytes = 4

    def prepare(self, builder: Any, step: Any) -> list[Any]:
        def widen(byte: int) -> Any:
            """Its bits take the same places in a float32, whose exponent has a larger bias."""
            bits = builder.ashr(builder.shl(step, WORDS(24 - 8 * byte)), WORDS(4))
            tiny = builder.bitcast(builder.and_(bits, WORDS(0x87F00000 - 2**32)), FLOATS)
            return builder.fmul(tiny, FLOATS(2.0**120))

        return [*map(widen, range(4))]

    def total(self, builder: Any, start: Any, steps: list[Any], values: Any) -> Any:
        total = FLOATS(None)
        for at, weights in enumerate(weights for step in steps for weights in step):
            x = splat(builder, load(builder, F32, values, 4 * at))
            total = call(builder, f"llvm.fmuladd.v{HALF}f32", FLOATS, weights, x, total)
        return total


IntegerDot = Vnni if HAS_VNNI else Avx2 if HAS_AVX2 else Neon if HAS_SIGNED_DOT else ByteDot
