"""The delta rule's inner loops, as LLVM vectors, over a panel of a state: [key_dim, columns].

Columns do not affect each other, so a panel is read and written while it is in the nearest cache.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from specserve.engine.kernels.cpu.intrinsics import F32, I8, I64, call
from specserve.engine.kernels.cpu.machine import CACHE_LINE
from specserve.engine.kernels.cpu.tile import prefetch, splat


def delta_step(columns: int) -> Any:
    """Make `step(depth, old, new, query, key, value, out, decay, gate, overlap)`, on addresses.

    `overlap` is query · key. With it the output follows from the panel at `old`, so `new` can be
    0 when nothing will read the new one. It can also be `old`.
    """
    vector = ir.VectorType(F32, columns)

    @intrinsic
    def step(  # type: ignore[no-untyped-def]
        typer, depth, old, new, query, key, value, out, decay, gate, overlap
    ):
        def build(context: Any, builder: Any, signature: Any, values: list[Any]) -> Any:
            depth, old, new, query, key, value, out = values[:7]
            decay, gate, overlap = (splat(builder, factor, columns) for factor in values[7:])

            def at(address: Any, index: Any, kind: Any = vector) -> Any:
                return builder.gep(builder.inttoptr(address, kind.as_pointer()), [index])

            def element(address: Any, index: Any) -> Any:
                return splat(builder, builder.load(at(address, index, F32)), columns)

            def fma(*operands: Any) -> Any:
                return call(builder, f"llvm.fmuladd.v{columns}f32", vector, *operands)

            sums = [cgutils.alloca_once_value(builder, vector(None)) for _ in range(2)]
            with cgutils.for_range(builder, depth) as loop:
                ahead = builder.bitcast(at(old, builder.add(loop.index, depth)), I8.as_pointer())
                for line in range(0, columns * 4, CACHE_LINE):
                    prefetch(builder, builder.gep(ahead, [I64(line)]))
                row = builder.load(at(old, loop.index), align=4)
                for cell, x in zip(sums, (key, query), strict=True):
                    builder.store(fma(row, element(x, loop.index), builder.load(cell)), cell)

            recalled, answer = (builder.fmul(decay, builder.load(cell)) for cell in sums)
            wanted = builder.load(at(value, I64(0)), align=4)
            change = builder.fmul(gate, builder.fsub(wanted, recalled))
            builder.store(fma(change, overlap, answer), at(out, I64(0)), align=4)

            rows = builder.select(builder.icmp_signed("==", new, I64(0)), I64(0), depth)
            with cgutils.for_range(builder, rows) as loop:
                row = builder.fmul(decay, builder.load(at(old, loop.index), align=4))
                row = fma(change, element(key, loop.index), row)
                builder.store(row, at(new, loop.index), align=4)
            return context.get_dummy_value()

        return types.void(*[types.int64] * 7, *[types.float32] * 3), build

    return step
