"""The parts of a softmax, as LLVM vectors. By itself, LLVM would use half the lanes, or one."""

import math
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from specserve.engine.kernels.cpu.intrinsics import F32, I32, I64, call
from specserve.engine.kernels.cpu.tile import splat

_LANES = 16  # a page of the cache has a whole number of these
_FLOATS, _WORDS, _SUMS = (ir.VectorType(kind, _LANES) for kind in (F32, I32, I64))
_FLAGS = ir.VectorType(ir.IntType(1), _LANES)
ONE = 2**30  # weight 1 in the integer sum
_ROUNDER = 1.5 * 2**23  # adding it rounds to an integer


def _at(builder: Any, kind: Any, address: Any, index: Any) -> Any:
    return builder.inttoptr(builder.add(address, builder.mul(index, I64(4))), kind.as_pointer())


def _constant(kind: Any, value: float) -> Any:
    return kind([value] * _LANES if isinstance(kind, ir.VectorType) else value)


def _build_exp(builder: Any, x: Any) -> Any:
    kind = x.type
    words, name = (I32, "f32") if kind == F32 else (_WORDS, f"v{_LANES}f32")

    def number(value: Any) -> Any:
        return _constant(kind, value) if isinstance(value, float) else value

    def fma(*operands: Any) -> Any:
        return call(builder, f"llvm.fmuladd.{name}", kind, *map(number, operands))

    x = builder.select(builder.fcmp_ordered(">", x, number(88.0)), number(88.0), x)
    shifted = fma(x, 1 / math.log(2), _ROUNDER)
    twos = builder.fsub(shifted, number(_ROUNDER))
    rest = fma(twos, 2.1219444005469057e-4, fma(twos, -0.693359375, x))  # ln 2 in two parts
    series = number(1 / 720)
    for power in range(5, -1, -1):
        series = fma(series, rest, 1 / math.factorial(power))
    exponent = builder.add(builder.bitcast(shifted, words), _constant(words, 127))
    power_of_two = builder.bitcast(builder.shl(exponent, _constant(words, 23)), kind)
    is_normal = builder.fcmp_ordered(">", x, number(-87.0))
    return builder.select(is_normal, builder.fmul(series, power_of_two), number(0.0))


@intrinsic
def exp(typer: Any, x: Any) -> Any:
    """e**x within 3e-7, and 0 below e**-87 or for NaN. A loop over it can be vectorised."""
    return types.float32(types.float32), lambda _, builder, __, values: _build_exp(builder, *values)


@intrinsic
def largest(typer: Any, address: Any, count: Any) -> Any:
    """The largest of `count` floats, ignoring NaN."""

    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        def fold(best: Any, start: Any, stop: Any, stride: int) -> Any:
            cell = cgutils.alloca_once_value(builder, best)
            with cgutils.for_range_slice(builder, start, stop, I64(stride)) as (index, _):
                item = builder.load(_at(builder, best.type, values[0], index), align=4)
                held = builder.load(cell)
                is_larger = builder.fcmp_ordered(">", item, held)
                builder.store(builder.select(is_larger, item, held), cell)
            return builder.load(cell)

        whole = builder.and_(values[1], I64(-_LANES))
        best = fold(_constant(_FLOATS, -np.inf), I64(0), whole, _LANES)
        best = call(builder, f"llvm.vector.reduce.fmax.v{_LANES}f32", F32, best, fastmath=["nnan"])
        return fold(best, whole, values[1], 1)

    return types.float32(types.int64, types.int64), build


@intrinsic
def exponentiate(typer: Any, address: Any, count: Any, peak: Any) -> Any:
    """Turn whole pages of scores into exp(score - peak). Returns their sum in ONEs, or -1 for NaN.

    The sum is of integers, and so does not depend on where in the pages each score stands.
    """

    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        peaks = splat(builder, values[2], _LANES)
        sums, faults = (cgutils.alloca_once_value(builder, kind(None)) for kind in (_SUMS, _FLAGS))
        with cgutils.for_range_slice(builder, I64(0), values[1], I64(_LANES)) as (index, _):
            where = _at(builder, _FLOATS, values[0], index)
            scores = builder.load(where, align=4)
            is_nan = builder.fcmp_unordered("uno", scores, scores)
            builder.store(builder.or_(builder.load(faults), is_nan), faults)
            weights = _build_exp(builder, builder.fsub(scores, peaks))
            builder.store(weights, where, align=4)
            operands = (weights, _constant(_FLOATS, float(ONE)), _constant(_FLOATS, 0.5))
            units = call(builder, f"llvm.fmuladd.v{_LANES}f32", _FLOATS, *operands)
            units = builder.zext(builder.fptosi(units, _WORDS), _SUMS)
            builder.store(builder.add(builder.load(sums), units), sums)
        total = call(builder, f"llvm.vector.reduce.add.v{_LANES}i64", I64, builder.load(sums))
        flags = builder.bitcast(builder.load(faults), ir.IntType(_LANES))
        return builder.select(builder.icmp_unsigned("!=", flags, flags.type(0)), I64(-1), total)

    return types.int64(types.int64, types.int64, types.float32), build
