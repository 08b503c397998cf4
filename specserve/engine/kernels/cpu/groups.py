"""The inner loop for quantised weights: a group is unpacked once, and every row passes over it.

Each group of a row is staged with its own scale, and a row's sums are added in order of depth, so
its result is the same among any other rows. `weights/packing.py` has the layout of a panel.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from specserve.engine.kernels.cpu.dots import ByteDot, Float8Dot, IntegerDot
from specserve.engine.kernels.cpu.intrinsics import F32, I8, I16, I32, I64, call
from specserve.engine.kernels.cpu.machine import CACHE_LINE
from specserve.engine.kernels.cpu.tile import FLOATS, HALF, WORDS, load, prefetch, splat
from specserve.engine.weights.packing import LOW_PLANES, STEPS
from specserve.engine.weights.quantised import GROUP, SCHEMES, Scales, Scheme

# A staged group is a count of entries, and room for one or two for each row. An entry has, by byte:
# its scale, the sum of its values, what the sum of each part starts from so that the scheme's zero
# counts as 0, where its row's sums are, and its values.
FIRST_ENTRY = 4
SCALE, TOTAL, STARTS, SUMS, VALUES = 0, 4, 8, 16, 20
_LEAD = 14336  # bytes that prefetching keeps ahead; measured


def _dot(scheme: Scheme) -> ByteDot:
    return Float8Dot(scheme.bits) if scheme.is_float else IntegerDot(scheme.bits)


def entry_bytes(scheme: Scheme) -> int:
    return VALUES + GROUP * _dot(scheme).value_bytes


def takes_remainders(scheme: Scheme) -> bool:
    """See `quantised.stage`. K-quants have no time to spare, and their own error is far larger."""
    return not (scheme.is_float or scheme.scales is Scales.NESTED)


def group_stride(scheme: Scheme, rows: int) -> int:
    """An odd number of cache lines, so that the groups spread over all sets of the cache."""
    size = FIRST_ENTRY + rows * (1 + takes_remainders(scheme)) * entry_bytes(scheme)
    return (-(-size // CACHE_LINE) | 1) * CACHE_LINE


class _Panel:
    """Reads a panel from start to end. Each plane comes as its left and right half."""

    def __init__(self, builder: Any, scheme: Scheme, address: Any) -> None:
        self._builder, self._scheme = builder, scheme
        self._cursor = cgutils.alloca_once_value(builder, address)

    def span(self) -> list[Any]:
        """For each half, the span's scale and any offset."""
        return [*map(self._coarse, *self._planes(I16, self._scheme.coarse_planes))]

    def group(self, coarse: list[Any]) -> list[tuple[list[Any], list[Any]]]:
        """For each half: a scale for each part, followed by any offset; and the steps."""
        b, scheme = self._builder, self._scheme
        fine, words = self._planes(I8, scheme.fine_planes), self._planes(I32, scheme.bits)
        halves = []
        for half, factors in enumerate(coarse):
            if fine:
                pairs = zip(factors * scheme.parts, fine, strict=True)
                factors = [b.fmul(wide, b.sitofp(plane[half], FLOATS)) for wide, plane in pairs]
            planes = [plane[half] for plane in words]
            halves.append((factors, [self._step(planes, step) for step in range(STEPS)]))
        return halves

    def _planes(self, element: Any, count: int) -> list[list[Any]]:
        b, size = self._builder, element.width // 8 * HALF
        start, kind = b.load(self._cursor), ir.VectorType(element, HALF)
        b.store(b.gep(start, [I64(2 * count * size)]), self._cursor)
        for line in range(0, 2 * count * size, CACHE_LINE):
            prefetch(b, b.gep(start, [I64(_LEAD + line)]))
        return [[load(b, kind, start, (2 * p + h) * size) for h in (0, 1)] for p in range(count)]

    def _coarse(self, *planes: Any) -> list[Any]:
        b, float16 = self._builder, ir.VectorType(ir.HalfType(), HALF)
        values = [b.fpext(b.bitcast(plane, float16), FLOATS) for plane in planes]
        if self._scheme.scales is not Scales.SINGLE:
            return values
        low, high = (b.zext(plane, WORDS) for plane in planes[:2])
        scale = b.bitcast(b.or_(low, b.shl(high, WORDS(16))), FLOATS)
        return [scale, *(b.fneg(b.fmul(scale, zero)) for zero in values[2:])]

    def _step(self, planes: list[Any], step: int) -> Any:
        b, extra = self._builder, self._scheme.bits - 4
        if self._scheme.bits == 8:
            return planes[step]
        codes = b.and_(b.lshr(planes[step // 2], WORDS(step % 2 * 4)), WORDS(0x0F0F0F0F))
        if extra:
            plane, at = divmod(step * extra, 8)
            move = b.shl if at < 4 else b.lshr
            high = move(planes[LOW_PLANES + plane], WORDS(abs(4 - at)))
            codes = b.or_(codes, b.and_(high, WORDS(((1 << extra) - 1) * 0x10101010)))
        return codes


def _add_entry(builder: Any, scheme: Scheme, halves: list[Any], entry: Any, sums: Any) -> None:
    dot, size = _dot(scheme), STEPS // scheme.parts

    def fma(*operands: Any) -> Any:
        return call(builder, f"llvm.fmuladd.v{HALF}f32", FLOATS, *operands)

    def staged(kind: Any, offset: int) -> Any:
        return splat(builder, load(builder, kind, entry, offset))

    for half, (factors, steps) in enumerate(halves):
        value = None
        for part, scale in enumerate(factors[: scheme.parts]):
            start = staged(I32, STARTS + 4 * part) if scheme.zero else WORDS(None)
            values = builder.gep(entry, [I64(VALUES + 4 * part * size * dot.value_bytes)])
            total = dot.total(builder, start, steps[part * size : (part + 1) * size], values)
            value = builder.fmul(total, scale) if value is None else fma(total, scale, value)
        where = builder.bitcast(builder.gep(sums, [I64(half * HALF * 4)]), FLOATS.as_pointer())
        value = fma(value, staged(F32, SCALE), builder.load(where, align=4))
        if scheme.has_offsets:
            value = fma(factors[-1], staged(F32, TOTAL), value)
        builder.store(value, where, align=4)


def _build_panel(builder: Any, scheme: Scheme, values: list[Any]) -> None:
    stride, spans, groups = values[:3]
    staged, weights, sums = (builder.inttoptr(address, I8.as_pointer()) for address in values[3:])
    panel, dot, size = _Panel(builder, scheme, weights), _dot(scheme), entry_bytes(scheme)

    with cgutils.for_range(builder, spans) as span:
        coarse = panel.span()
        with cgutils.for_range(builder, groups) as group:
            halves = [
                (factors, [dot.prepare(builder, step) for step in steps])
                for factors, steps in panel.group(coarse)
            ]
            index = builder.add(builder.mul(span.index, groups), group.index)
            start = builder.gep(staged, [builder.mul(index, stride)])
            count = builder.zext(load(builder, I32, start), I64)
            with cgutils.for_range(builder, count) as each:
                offset = builder.add(builder.mul(each.index, I64(size)), I64(FIRST_ENTRY))
                entry = builder.gep(start, [offset])
                out = builder.gep(sums, [load(builder, I32, entry, SUMS)])
                _add_entry(builder, scheme, halves, entry, out)


@intrinsic
def multiply_panel(  # type: ignore[no-untyped-def]
    typer, scheme, stride, spans, groups, staged, weights, sums
):
    """sums += staged @ panel. `scheme` indexes SCHEMES; `stride` is that of the staged groups."""

    def build(context: Any, builder: Any, signature: Any, values: list[Any]) -> Any:
        done = builder.append_basic_block()
        switch = builder.switch(values[0], done)
        for index, each in enumerate(SCHEMES):
            switch.add_case(I64(index), case := builder.append_basic_block())
            builder.position_at_end(case)
            _build_panel(builder, each, values[1:])
            builder.branch(done)
        builder.position_at_end(done)
        return context.get_dummy_value()

    return types.void(*[types.int64] * 7), build
