"""The inner loop for quantised weights: a group is unpacked once, and every row passes over it.

Each group of a row is staged with its own scale, and a row's sums are added in order of depth, so
its result is the same among any other rows. `weights/packing.py` has the layout of a panel.
"""

import functools
from collections.abc import Callable, Iterator
from itertools import batched, zip_longest
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from specserve.engine.kernels.cpu.dots import ByteDot, Chain, Float8Dot, IntegerDot
from specserve.engine.kernels.cpu.intrinsics import F32, I8, I16, I32, I64, call, cases
from specserve.engine.kernels.cpu.machine import CACHE_LINE, PANEL, STREAM_LEAD, STREAMS
from specserve.engine.kernels.cpu.tile import FLOATS, HALF, WORDS, load, prefetch, splat
from specserve.engine.weights.packing import LOW_PLANES, STEPS, group_bytes
from specserve.engine.weights.quantised import FLOAT4_VALUES, GROUP, SCHEMES, Scales, Scheme

# A staged group is a count of entries, and room for one or two for each row. An entry has, by byte:
# its scale, the sum of its values, what the sum of each part starts from so that the scheme's zero
# counts as 0, where its row's sums are, and its values.
FIRST_ENTRY = 4
SCALE, TOTAL, STARTS, SUMS, VALUES = 0, 4, 8, 16, 20
_LEAD = 14336  # bytes that prefetching keeps ahead; measured
_Planes = Callable[[int, int], Any]  # loads a plane's half


def _dot(scheme: Scheme) -> ByteDot:
    return Float8Dot(scheme.bits) if scheme.is_float else IntegerDot(scheme.value_bits)


def entry_bytes(scheme: Scheme) -> int:
    return VALUES + GROUP * _dot(scheme).value_bytes


def bounds_pairs(scheme: Scheme) -> bool:
    return _dot(scheme).bounds_pairs


def takes_remainders(scheme: Scheme) -> bool:
    """See `quantised._stage`. K-quants have no time to spare, and their own error is far larger."""
    return not (scheme.is_float or scheme.scales is Scales.NESTED)


def group_stride(scheme: Scheme, rows: int) -> int:
    """An odd number of cache lines, so that the groups spread over all sets of the cache."""
    size = FIRST_ENTRY + rows * (1 + takes_remainders(scheme)) * entry_bytes(scheme)
    return (-(-size // CACHE_LINE) | 1) * CACHE_LINE


class _Panel:
    """Reads on from an address. Each plane has a left and a right half."""

    def __init__(self, builder: Any, address: Any, lead: Any) -> None:
        self._builder, self._address, self._lead = builder, address, lead

    def take(self, element: Any, count: int) -> _Planes:
        b, size = self._builder, element.width // 8 * HALF
        start, kind = self._address, ir.VectorType(element, HALF)
        self._address = b.gep(start, [I64(2 * count * size)])
        for line in range(0, 2 * count * size, CACHE_LINE):
            prefetch(b, b.gep(b.gep(start, [self._lead]), [I64(line)]))
        return lambda plane, half: load(b, kind, start, (2 * plane + half) * size)


def _span_factors(builder: Any, scheme: Scheme, planes: list[Any]) -> list[Any]:
    """Its scale, and any offset."""
    if scheme.scales is Scales.POWER:
        return [builder.bitcast(builder.shl(builder.zext(planes[0], WORDS), WORDS(16)), FLOATS)]
    float16 = ir.VectorType(ir.HalfType(), HALF)
    values = [builder.fpext(builder.bitcast(plane, float16), FLOATS) for plane in planes]
    if scheme.scales is not Scales.SINGLE:
        return values
    low, high = (builder.zext(plane, WORDS) for plane in planes[:2])
    scale = builder.bitcast(builder.or_(low, builder.shl(high, WORDS(16))), FLOATS)
    return [scale, *(builder.fneg(builder.fmul(scale, zero)) for zero in values[2:])]


class _Half:
    """Of a group. Each piece is unpacked where it is first used, so that few are live at once."""

    def __init__(
        self, builder: Any, scheme: Scheme, side: int, span: Any, fine: _Planes, words: _Planes
    ) -> None:
        self._builder, self._scheme, self._side = builder, scheme, side
        self._span, self._fine, self._words = span[side], fine, functools.cache(words)
        self.codes, self.factors = functools.cache(self._codes), functools.cache(self._factors)

    def unpack(self) -> None:
        self.factors()
        for step in range(STEPS):
            self.codes(step)

    def add_product(self, entry: Any, sums: Any) -> Chain:
        b, scheme, size = self._builder, self._scheme, STEPS // self._scheme.parts

        def fma(*operands: Any) -> Any:
            return call(b, f"llvm.fmuladd.v{HALF}f32", FLOATS, *operands)

        def staged(kind: Any, offset: int) -> Any:
            return splat(b, load(b, kind, entry, offset))

        value, values = None, b.gep(entry, [I64(VALUES)])
        for part in range(scheme.parts):
            start = staged(I32, STARTS + 4 * part) if scheme.zero else WORDS(None)
            steps = range(part * size, (part + 1) * size)
            total = yield from _dot(scheme).total(b, start, steps, self.codes, values)
            yield
            scale = self.factors()[part]
            value = b.fmul(total, scale) if value is None else fma(total, scale, value)
            yield
        factor = staged(F32, SCALE)
        total = staged(F32, TOTAL) if scheme.has_offsets else None
        where = b.bitcast(b.gep(sums, [load(b, I32, entry, SUMS)]), FLOATS.as_pointer())
        where = b.gep(where, [I64(self._side)])
        yield  # two entries may be of one row, so nothing may come between this load and its store
        value = fma(value, factor, b.load(where, align=4))
        b.store(fma(self.factors()[-1], total, value) if total else value, where, align=4)

    def _factors(self) -> list[Any]:
        """A scale for each part, followed by any offset."""
        b, scheme = self._builder, self._scheme
        if not scheme.fine_planes:
            return list(self._span)
        wides = enumerate(self._span * scheme.parts)
        return [b.fmul(wide, b.sitofp(self._fine(at, self._side), FLOATS)) for at, wide in wides]

    def _codes(self, step: int) -> list[Any]:
        b, extra, dot = self._builder, self._scheme.bits - 4, _dot(self._scheme)
        if self._scheme.bits == 8:
            return dot.prepare(b, self._words(step, self._side))
        low = b.lshr(self._words(step // 2, self._side), WORDS(step % 2 * 4))
        codes = b.and_(low, WORDS(0x0F0F0F0F))
        if self._scheme.scales is Scales.POWER:
            codes = dot.look_up(b, [value + self._scheme.zero for value in FLOAT4_VALUES], codes)
        if extra:
            plane, at = divmod(step * extra, 8)
            move = b.shl if at < 4 else b.lshr
            high = move(self._words(LOW_PLANES + plane, self._side), WORDS(abs(4 - at)))
            codes = b.or_(codes, b.and_(high, WORDS(((1 << extra) - 1) * 0x10101010)))
        return dot.prepare(b, codes)


def _build_group(
    builder: Any, scheme: Scheme, halves: Callable[[], list[_Half]], staged: Any, sums: Any
) -> None:
    tile, size = _dot(scheme).tile_rows, entry_bytes(scheme)

    def add_tile(own: list[_Half], first: Any, rows: int) -> None:
        start = builder.gep(staged, [builder.mul(first, I64(size))])
        entries = [builder.gep(start, [I64(FIRST_ENTRY + row * size)]) for row in range(rows)]
        for _ in zip_longest(*(half.add_product(entry, sums) for entry in entries for half in own)):
            pass

    count = builder.zext(load(builder, I32, staged), I64)
    for rows in cases(builder, count, range(1, 2 * tile - 1), with_rest=True):
        if rows:
            add_tile(halves(), I64(0), rows)
            continue
        # Many rows share one unpacking, even where it does not fit the registers.
        for half in (unpacked := halves()):
            half.unpack()
        tiled = builder.sub(count, builder.urem(count, I64(tile)))
        for start, stop, step in ((I64(0), tiled, tile), (tiled, count, 1)):
            with cgutils.for_range_slice(builder, start, stop, I64(step)) as (first, _):
                add_tile(unpacked, first, step)


def _build_panels(builder: Any, scheme: Scheme, values: list[Any]) -> None:
    b, (stride, spans, groups, gap, sums_gap) = builder, values[:5]
    staged, weights, sums = (b.inttoptr(address, I8.as_pointer()) for address in values[5:])
    is_alone = b.icmp_signed("==", gap, I64(0)) if STREAMS > 1 else cgutils.true_bit
    streams, lead = (
        b.select(is_alone, I64(1), I64(STREAMS)),
        b.select(is_alone, I64(_LEAD), I64(STREAM_LEAD)),
    )
    head_bytes, size = I64(2 * PANEL * scheme.coarse_planes), I64(group_bytes(scheme, PANEL))
    count = 1 + scheme.has_offsets
    factors = cgutils.alloca_once(b, ir.ArrayType(ir.ArrayType(FLOATS, 2 * count), STREAMS))

    def each_stream(offset: Any) -> Iterator[tuple[Any, _Panel, list[Any]]]:
        """A loop over the panels: the index, a reader from `offset` on, and its span's factors."""
        with cgutils.for_range(b, streams) as (index, _):
            cells = [b.gep(factors, [I64(0), index, I64(at)]) for at in range(2 * count)]
            yield index, _Panel(b, b.gep(weights, [b.add(offset, b.mul(index, gap))]), lead), cells

    with cgutils.for_range(b, spans) as (span, _):
        start = b.mul(span, b.add(head_bytes, b.mul(groups, size)))
        for _, panel, cells in each_stream(start):
            coarse, planes = panel.take(I16, scheme.coarse_planes), range(scheme.coarse_planes)
            left, right = (_span_factors(b, scheme, [coarse(p, s) for p in planes]) for s in (0, 1))
            for value, cell in zip(left + right, cells, strict=True):
                b.store(value, cell)
        with cgutils.for_range(b, groups) as (group, _):
            rows = b.gep(staged, [b.mul(b.add(b.mul(span, groups), group), stride)])
            for index, panel, cells in each_stream(
                b.add(b.add(start, head_bytes), b.mul(group, size))
            ):
                given = (panel.take(I8, scheme.fine_planes), panel.take(I32, scheme.bits))
                halves = functools.partial(_halves, b, scheme, cells, *given)
                _build_group(b, scheme, halves, rows, b.gep(sums, [b.mul(index, sums_gap)]))


def _halves(builder: Any, scheme: Scheme, cells: list[Any], *planes: _Planes) -> list[_Half]:
    wide = [*batched(map(builder.load, cells), len(cells) // 2)]
    return [_Half(builder, scheme, side, wide, *planes) for side in (0, 1)]


@intrinsic
def multiply_panels(  # type: ignore[no-untyped-def]
    typer, scheme, stride, spans, groups, gap, sums_gap, staged, weights, sums
):
    """sums += staged @ panel, for one panel or for STREAMS that are `gap` bytes apart.

    `scheme` indexes SCHEMES, and `stride` is that of the staged groups.
    """

    def build(context: Any, builder: Any, signature: Any, values: list[Any]) -> Any:
        for index in cases(builder, values[0], range(len(SCHEMES))):
            _build_panels(builder, SCHEMES[index], values[1:])
        return context.get_dummy_value()

    return types.void(*[types.int64] * 9), build
