"""The one inner loop behind dense products and attention: a few rows times a panel of columns.

The sums stay in registers, and each is added up in order of depth, so a row's result is the same
in any tile. The loop is written as LLVM vectors, which become AVX-512, AVX2 or NEON code.
"""

from collections.abc import Callable
from itertools import product
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from specserve.engine.kernels.cpu.intrinsics import F32, I8, I32, I64, call, cases, inline
from specserve.engine.kernels.cpu.machine import CACHE_LINE, PANEL, TILE_ROWS

BLOCK_STEPS = 256  # of one call, whose weights stay in the first-level cache
HALF = PANEL // 2
FLOATS = ir.VectorType(F32, HALF)
WORDS = ir.VectorType(I32, HALF)


def load(builder: Any, kind: Any, address: Any, offset: int = 0) -> Any:
    where = builder.gep(address, [I64(offset)])
    return builder.load(builder.bitcast(where, kind.as_pointer()), align=1)


def prefetch(builder: Any, address: Any) -> None:
    call(builder, "llvm.prefetch.p0", ir.VoidType(), address, I32(0), I32(3), I32(1))


def splat(builder: Any, value: Any, lanes: int = HALF) -> Any:
    vector = builder.insert_element(ir.VectorType(value.type, lanes)(None), value, I32(0))
    return builder.shuffle_vector(vector, vector, ir.VectorType(I32, lanes)(None))


def shuffle(builder: Any, first: Any, second: Any, picks: list[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.VectorType(I32, len(picks))(picks))


class Float32:
    """A panel format. Each step takes 4 bytes of every row and `step_bytes` of the panel."""

    step_bytes = PANEL * 4
    header_bytes = 0  # in front of each block of steps
    run = 1  # steps that are read together, and that `step_bytes` is then for

    def reader(self, builder: Any, header: Any) -> Callable[[Any], list[list[Any]]]:
        """`load`, for each run of one block."""
        return lambda panel: [self.load(builder, panel)]

    def load(self, builder: Any, panel: Any) -> list[Any]:
        """The left and right halves of the panel at one step."""
        return [load(builder, FLOATS, panel, half * HALF * 4) for half in (0, 1)]

    def add_product(self, builder: Any, total: Any, weights: Any, x: Any) -> Any:
        x = builder.bitcast(x, FLOATS)
        return call(builder, f"llvm.fmuladd.v{HALF}f32", FLOATS, weights, x, total)


class Float16(Float32):
    step_bytes = PANEL * 2

    def load(self, builder: Any, panel: Any) -> list[Any]:
        kind = ir.VectorType(ir.HalfType(), HALF)
        return [builder.fpext(load(builder, kind, panel, at), FLOATS) for at in (0, HALF * 2)]


class BFloat16(Float32):
    """A word holds columns j and j + HALF. A shift and a mask turn them into float32."""

    step_bytes = PANEL * 2

    def load(self, builder: Any, panel: Any) -> list[Any]:
        return self.widen(builder, load(builder, WORDS, panel))

    def widen(self, builder: Any, words: Any) -> list[Any]:
        left = builder.shl(words, WORDS([16] * HALF))
        right = builder.and_(words, WORDS([-0x10000] * HALF))
        return [builder.bitcast(half, FLOATS) for half in (left, right)]


class _BrainFloat(ir.Type):
    def _to_string(self) -> str:
        return "bfloat"


class BFloat16Pairs(Float32):
    """A word holds two depths of a column, as do the rows: one instruction multiplies both."""

    pairs = ir.VectorType(_BrainFloat(), PANEL)

    def add_product(self, builder: Any, total: Any, weights: Any, x: Any) -> Any:
        operands = (builder.bitcast(value, self.pairs) for value in (weights, x))
        return call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", FLOATS, total, *operands)


def _build_loop(builder: Any, form: Float32, rows: int, values: list[Any]) -> None:
    steps, x, x_stride, panel, out, out_stride, ahead, ahead_step, header = values
    x, panel, out, ahead = (builder.inttoptr(a, I8.as_pointer()) for a in (x, panel, out, ahead))

    def advance(base: Any, count: Any, stride: Any) -> Any:
        return builder.gep(base, [builder.mul(count, stride)])

    row_starts = [advance(x, I64(row), x_stride) for row in range(rows)]
    cells = [(row, half) for row in range(rows) for half in (0, 1)]
    results, sums = {}, {}
    for row, half in cells:
        result = builder.bitcast(advance(out, I64(row), out_stride), FLOATS.as_pointer())
        results[row, half] = builder.gep(result, [I64(half)])
        first = builder.load(results[row, half], align=4)
        sums[row, half] = cgutils.alloca_once_value(builder, first)

    read = form.reader(builder, builder.inttoptr(header, I8.as_pointer()))
    with cgutils.for_range(builder, steps) as loop:
        lines = -(-form.step_bytes // CACHE_LINE)
        for line in range(lines):
            within = builder.udiv(builder.mul(ahead_step, I64(line)), I64(lines))
            prefetch(builder, builder.gep(advance(ahead, loop.index, ahead_step), [within]))
        run = read(advance(panel, loop.index, I64(form.step_bytes)))
        for (step, weights), (row, start) in product(enumerate(run), enumerate(row_starts)):
            value = load(builder, I32, advance(start, loop.index, I64(4 * form.run)), 4 * step)
            value = splat(builder, value)
            for half in (0, 1):
                cell = sums[row, half]
                total = form.add_product(builder, builder.load(cell), weights[half], value)
                builder.store(total, cell)

    for row, half in cells:
        builder.store(builder.load(sums[row, half]), results[row, half], align=4)


def tile_product(form: Float32) -> Any:
    """Make `multiply(rows, steps, x, x_stride, panel, out, out_stride, ahead, ahead_step, header)`.

    It adds x[:rows] @ panel to out[:rows, :PANEL]; strides are in bytes. Meanwhile it prefetches
    `ahead_step` bytes a step from `ahead` on, so that memory and arithmetic overlap.
    """

    @intrinsic
    def multiply(  # type: ignore[no-untyped-def]
        typer, rows, steps, x, x_stride, panel, out, out_stride, ahead, ahead_step, header
    ):
        def build(context: Any, builder: Any, signature: Any, values: list[Any]) -> Any:
            for count in cases(builder, values[0], range(1, TILE_ROWS + 1)):
                _build_loop(builder, form, count, values[1:])
            return context.get_dummy_value()

        return types.void(*[types.int64] * 10), build

    return multiply


@inline
def tile_size(rows: int) -> int:
    """Rows per tile when `rows` are shared evenly among as few tiles as hold them."""
    tiles = (rows + TILE_ROWS - 1) // TILE_ROWS
    return (rows + tiles - 1) // tiles
