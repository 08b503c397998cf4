"""The products of one group of 32 codes with one row, in each processor's best instructions."""

from collections.abc import Callable, Generator
from itertools import batched
from typing import Any

from llvmlite import ir

from specserve.engine.kernels.cpu.intrinsics import F32, I8, I16, I32, call
from specserve.engine.kernels.cpu.machine import HAS_AVX2, HAS_AVX512, HAS_SIGNED_DOT, HAS_VNNI
from specserve.engine.kernels.cpu.tile import FLOATS, HALF, WORDS, load, shuffle, splat

_BYTES, _SHORTS = ir.VectorType(I8, 4 * HALF), ir.VectorType(I16, 2 * HALF)

# Emits instructions that depend on each other, and yields where another chain's may come between.
Chain = Generator[None, None, Any]
Codes = Callable[[int], list[Any]]  # of a step, as prepared


class ByteDot:
    """Unsigned codes times int8, four to a lane. This one is for any processor."""

    value_bytes = 1  # of a staged row
    tile_rows = 1  # whose chains are interleaved
    bounds_pairs = False  # the sum of two neighbouring values must fit int8 too

    def __init__(self, bits: int) -> None:
        self._bits = bits

    def prepare(self, builder: Any, step: Any) -> list[Any]:
        """What `total` needs of a step's codes. All rows share it."""
        return [step]

    def look_up(self, builder: Any, table: list[int], codes: Any) -> Any:
        """Each byte of `codes` picks one of 16."""
        codes = builder.bitcast(codes, _BYTES)
        if HAS_AVX2:
            name = "avx512.pshuf.b.512" if HAS_AVX512 else "avx2.pshuf.b"
            found = call(builder, f"llvm.x86.{name}", _BYTES, _BYTES(table * (HALF // 4)), codes)
            return builder.bitcast(found, WORDS)
        entries = [_BYTES(value) for value in table]
        for bit in (1, 2, 4, 8):
            is_set = builder.icmp_unsigned("!=", builder.and_(codes, _BYTES(bit)), _BYTES(0))
            entries = [builder.select(is_set, odd, even) for even, odd in batched(entries, 2)]
        return builder.bitcast(entries[0], WORDS)

    def total(self, builder: Any, start: Any, steps: range, codes: Codes, values: Any) -> Chain:
        """`start` plus the products of `steps` with the staged `values`, as float32."""
        for step in steps:
            start = self._add(builder, start, codes(step), _four(builder, values, step))
            yield
        return builder.sitofp(start, FLOATS)

    def _add(self, builder: Any, total: Any, codes: list[Any], x: Any) -> Any:
        def byte(words: Any, index: int, shift_right: Any) -> Any:
            return shift_right(builder.shl(words, WORDS(24 - 8 * index)), WORDS(24))

        for index in range(4):
            factors = byte(codes[0], index, builder.lshr), byte(x, index, builder.ashr)
            total = builder.add(total, builder.mul(*factors))
        return total


def _four(builder: Any, values: Any, step: int) -> Any:
    return splat(builder, load(builder, I32, values, 4 * step))


def _pin(builder: Any, value: Any) -> Any:
    """Keeps LLVM from gathering a sum's additions at its end, which spills their terms."""
    return builder.asm(ir.FunctionType(value.type, [value.type]), "", "=v,0", [value], False)


class Vnni(ByteDot):
    def _add(self, builder: Any, total: Any, codes: list[Any], x: Any) -> Any:
        return call(builder, f"llvm.x86.avx512.vpdpbusd.{32 * HALF}", WORDS, total, *codes, x)


class Avx2(ByteDot):
    """Its instruction adds each two products in 16 bits, and saturates."""

    tile_rows = 4  # with fewer, Zen 3 waits for each chain; with more, their sums spill

    def __init__(self, bits: int) -> None:
        self.bounds_pairs = bits > 5
        self._run = (256 if self.bounds_pairs else 128) >> bits  # steps whose sums fit 16 bits

    def total(self, builder: Any, start: Any, steps: range, codes: Codes, values: Any) -> Chain:
        to_shorts, to_words = (
            ("avx512.pmaddubs.w.512", "avx512.pmaddw.d.512")
            if HAS_AVX512
            else ("avx2.pmadd.ub.sw", "avx2.pmadd.wd")
        )
        total = WORDS(None)
        for first in steps[:: self._run]:
            sums = _SHORTS(None)
            for step in range(first, first + self._run):
                pair = *codes(step), _four(builder, values, step)
                operands = (builder.bitcast(each, _BYTES) for each in pair)
                sums = builder.add(sums, call(builder, f"llvm.x86.{to_shorts}", _SHORTS, *operands))
                sums = _pin(builder, sums)
                if step + 1 < first + self._run:
                    yield
            total = builder.add(
                total, call(builder, f"llvm.x86.{to_words}", WORDS, sums, _SHORTS(1))
            )
            yield
        return builder.sitofp(builder.add(total, start), FLOATS)


class Neon(ByteDot):
    """Its instruction takes signed bytes, so a code of 8 bits goes in as two nibbles."""

    def prepare(self, builder: Any, step: Any) -> list[Any]:
        if self._bits < 8:
            return [step]
        return [builder.and_(builder.lshr(step, WORDS(at)), WORDS(0x0F0F0F0F)) for at in (0, 4)]

    def total(self, builder: Any, start: Any, steps: range, codes: Codes, values: Any) -> Chain:
        words, octets = ir.VectorType(I32, 4), ir.VectorType(I8, 16)
        for nibble in range(len(codes(steps[0]))):
            quarters = [words(None), words(None)]
            for step in steps:
                pair = codes(step)[nibble], _four(builder, values, step)
                for at, lanes in enumerate(([0, 1, 2, 3], [4, 5, 6, 7])):
                    operands = (
                        builder.bitcast(shuffle(builder, v, v, lanes), octets) for v in pair
                    )
                    name = "llvm.aarch64.neon.sdot.v4i32.v16i8"
                    quarters[at] = call(builder, name, words, quarters[at], *operands)
                yield
            joined = shuffle(builder, quarters[0], quarters[1], [*range(8)])
            start = builder.add(start, builder.mul(joined, WORDS(16**nibble)))
        return builder.sitofp(start, FLOATS)


class Float8Dot(ByteDot):
    """Codes that are float8 e4m3, times float32."""

    value_bytes = 4
    tile_rows = 1 if HAS_AVX512 else 4

    def prepare(self, builder: Any, step: Any) -> list[Any]:
        def widen(byte: int) -> Any:
            """Its bits take the same places in a float32, whose exponent has a larger bias."""
            bits = builder.ashr(builder.shl(step, WORDS(24 - 8 * byte)), WORDS(4))
            tiny = builder.bitcast(builder.and_(bits, WORDS(0x87F00000 - 2**32)), FLOATS)
            return builder.fmul(tiny, FLOATS(2.0**120))

        return [*map(widen, range(4))]

    def total(self, builder: Any, start: Any, steps: range, codes: Codes, values: Any) -> Chain:
        total = FLOATS(None)
        for step in steps:
            for at, weights in enumerate(codes(step), 4 * step):
                x = splat(builder, load(builder, F32, values, 4 * at))
                total = call(builder, f"llvm.fmuladd.v{HALF}f32", FLOATS, weights, x, total)
                yield
        return total


IntegerDot = Vnni if HAS_VNNI else Avx2 if HAS_AVX2 else Neon if HAS_SIGNED_DOT else ByteDot
