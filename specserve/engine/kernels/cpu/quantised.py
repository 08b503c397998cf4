"""Around the product with quantised weights: staging its rows, and reading a row of a table."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from specserve.engine.kernels.cpu.groups import FIRST_ENTRY, SCALE, STARTS, SUMS, TOTAL, VALUES
from specserve.engine.kernels.cpu.intrinsics import (
    F32,
    I8,
    I32,
    I64,
    arguments,
    call,
    floats,
    from_float16,
    halves,
    inline,
    integers,
    kernel,
    octets,
    record_at,
    words,
)
from specserve.engine.kernels.cpu.machine import PANEL
from specserve.engine.kernels.cpu.rowwise import dot
from specserve.engine.kernels.cpu.tile import load, shuffle, splat
from specserve.engine.weights.packing import LOW_PLANES
from specserve.engine.weights.quantised import GROUP

_FLOATS, _WORDS = ir.VectorType(F32, GROUP), ir.VectorType(I32, GROUP)
# A value this many times its row's root mean square leaves its group's others few steps. Under 1%
# of groups have one, and they cause nearly half the error, so their remainders are staged too.
_OUTLIER = 18


@intrinsic
def _round_group(
    typer: Any, source: Any, entry: Any, remainders: Any, zero: Any, parts: Any, pairs: Any
) -> Any:
    """Stage 32 floats as int8, and return the largest, or with `pairs` the largest pair's sum.

    With a NaN or infinity, so is the scale.
    """

    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        source, entry = (builder.inttoptr(address, I8.as_pointer()) for address in values[:2])
        x, zero = load(builder, _FLOATS, source), builder.trunc(values[3], I32)
        sums = builder.fadd(x, shuffle(builder, x, x, [at ^ 1 for at in range(GROUP)]))
        sums = builder.select(builder.trunc(values[5], ir.IntType(1)), sums, x)
        sizes = (builder.and_(builder.bitcast(v, _WORDS), _WORDS(0x7FFFFFFF)) for v in (x, sums))
        magnitudes = call(builder, f"llvm.umax.v{GROUP}i32", _WORDS, *sizes)
        largest = call(builder, f"llvm.vector.reduce.umax.v{GROUP}i32", I32, magnitudes)
        largest = call(builder, "llvm.umax.i32", I32, largest, I32(0x0C000000))  # 2**-103
        largest = builder.bitcast(largest, F32)
        scaled = builder.fmul(x, splat(builder, builder.fdiv(F32(127), largest), GROUP))
        # Adding 1.5 * 2**23 rounds, and leaves the integer in the low bits.
        rounded = builder.bitcast(builder.fadd(scaled, _FLOATS(1.5 * 2**23)), _WORDS)
        codes = builder.sub(rounded, _WORDS(0x4B400000))
        halves = (shuffle(builder, codes, codes, [*range(at, at + 16)]) for at in (0, 16))
        first, second = (call(builder, "llvm.vector.reduce.add.v16i32", I32, h) for h in halves)
        total, scale = builder.add(first, second), builder.fmul(largest, F32(1 / 127))
        first = builder.select(builder.icmp_signed("==", values[4], I64(1)), total, first)
        for offset, value in (
            (SCALE, scale),
            (TOTAL, builder.fmul(scale, builder.sitofp(total, F32))),
            (STARTS, builder.mul(first, builder.neg(zero))),
            (STARTS + 4, builder.mul(second, builder.neg(zero))),
            (VALUES, builder.trunc(codes, ir.VectorType(I8, GROUP))),
        ):
            where = builder.bitcast(builder.gep(entry, [I64(offset)]), value.type.as_pointer())
            builder.store(value, where, align=1)
        taken = builder.fmul(builder.sitofp(codes, _FLOATS), splat(builder, scale, GROUP))
        builder.store(
            builder.fsub(x, taken), builder.inttoptr(values[2], _FLOATS.as_pointer()), align=4
        )
        return largest

    return types.float32(*[types.int64] * 6), build


@inline
def rows_of(a: Any, expert: int) -> tuple[int, int]:
    """Its first row, and how many it has. A plain matrix is one expert that has them all."""
    if not a.starts:
        return 0, a.rows
    starts = integers(a.starts + expert * 8, 2)
    return starts[0], starts[1] - starts[0]


@inline
def staged_groups(a: Any, first: int, count: int) -> tuple[int, int]:
    """Where a run of rows is staged, and its groups' stride. For experts, `stride` is one row's."""
    return a.staged + first * (a.inputs // GROUP) * a.stride, a.stride * (count if a.starts else 1)


STAGE_GROUPS = arguments(
    "x rows inputs order order_stride is_float remainders zero parts pairs entry_bytes staged "
    "stride starts experts shares"
)


@kernel
def stage(record: int, share: int, scratch: int) -> None:
    a = record_at(record, STAGE_GROUPS)
    for expert in range(a.experts):
        first, count = rows_of(a, expert)
        if count:
            _stage(a, a.order + expert * a.order_stride * 8, first, count, share, scratch)


@kernel
def _stage(a: Any, orders: int, first: int, rows: int, share: int, scratch: int) -> None:
    """Shares are of the groups, so that no two threads write to one line of the cache."""
    groups, size, zero, parts = a.inputs // GROUP, a.entry_bytes, a.zero, a.parts
    own = range(groups * share // a.shares, groups * (share + 1) // a.shares)
    gathered, remainders = floats(scratch, GROUP), scratch + GROUP * 4
    staged, stride = staged_groups(a, first, rows)
    for group in own:
        words(staged + group * stride, 1)[0] = rows
    for row in range(rows):
        x = floats(a.x + (first + row) * a.inputs * 4, a.inputs)
        limit = _OUTLIER * np.sqrt(dot(x, x) / len(x)) if a.remainders else np.inf
        for group in own:
            source, start = np.int64(x.ctypes.data) + group * GROUP * 4, staged + group * stride
            entry, count = start + FIRST_ENTRY + row * size, words(start, 1)
            words(entry + SUMS, 1)[0] = row * PANEL * 4
            if a.order:
                order, source = integers(orders + group * GROUP * 8, GROUP), np.int64(scratch)
                for i in range(GROUP):
                    gathered[i] = x[order[i]]
            if a.is_float:
                floats(entry + SCALE, 1)[0] = 1
                for i in range(GROUP):
                    floats(entry + VALUES, GROUP)[i] = floats(source, GROUP)[i]
            elif _round_group(source, entry, remainders, zero, parts, a.pairs) > limit:
                entry, count[0] = start + FIRST_ENTRY + count[0] * size, count[0] + 1
                words(entry + SUMS, 1)[0] = row * PANEL * 4
                _round_group(remainders, entry, remainders, zero, parts, a.pairs)


LOOK_UP = arguments(
    "panels span_bytes span bits zero has_offsets fine_planes width indices index_stride out"
)


@inline
def _code(planes: Any, column: int, index: int) -> int:
    """`planes` is a group's, as [bits, PANEL * 4] bytes."""
    step, byte, extra = index >> 2, column * 4 + (index & 3), len(planes) - 4
    if len(planes) == 8:
        return int(planes[step, byte] & 0xFF)
    code = planes[step >> 1, byte] >> (step & 1) * 4 & 15
    if extra:
        high = planes[LOW_PLANES + (step * extra >> 3), byte] >> (step * extra & 7)
        code |= (high & (1 << extra) - 1) << 4
    return int(code)


@kernel
def look_up(record: int, row: int, scratch: int) -> None:
    """One row of a matrix with float16 scales, which is a column of one of its panels."""
    a = record_at(record, LOOK_UP)
    panel, column = divmod(integers(a.indices + row * a.index_stride * 8, 1)[0], PANEL)
    out, spans = floats(a.out + row * a.width * 4, (a.width // GROUP, GROUP)), a.width // a.span
    for span in range(spans):
        at = a.panels + (panel * spans + span) * a.span_bytes
        coarse, at = halves(at, (2, PANEL)), at + (1 + a.has_offsets) * 2 * PANEL
        for group in range(span * a.span // GROUP, (span + 1) * a.span // GROUP):
            early = late = from_float16(coarse[0, column])
            offset = from_float16(coarse[1, column]) if a.has_offsets else np.float32(0)
            if a.fine_planes:
                fine, at = octets(at, (2, PANEL)), at + 2 * PANEL
                early, offset = early * fine[0, column], offset * fine[1, column]
                late = early if a.has_offsets else late * fine[1, column]
            planes, at = octets(at, (a.bits, 4 * PANEL)), at + a.bits * 4 * PANEL
            for i in range(GROUP):
                code = np.float32(_code(planes, column, i) - a.zero)
                out[group, i] = (early if i < GROUP // 2 else late) * code + offset
