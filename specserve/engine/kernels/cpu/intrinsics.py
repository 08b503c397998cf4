"""What the kernels need and Numba lacks: raw addresses, atomics and 16-bit floats."""

from collections.abc import Iterator
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F32 = ir.FloatType()

# Element types of tables and caches.
FLOAT32, FLOAT16, BFLOAT16 = range(3)

# Kernels allocate nothing, so they need no reference counts, and only the tape calls them.
_OPTIONS: dict[str, Any] = {
    "error_model": "numpy",
    "_nrt": False,
    "no_cpython_wrapper": True,
    "no_cfunc_wrapper": True,
}
kernel: Any = numba.njit(**_OPTIONS)
inline: Any = numba.njit(forceinline=True, **_OPTIONS)
macro: Any = numba.njit(inline="always", **_OPTIONS)  # the only kind that may return a view
# May reorder a sum. The order still depends only on its length, so use it within one row.
reduction: Any = numba.njit(fastmath={"reassoc", "nsz"}, **_OPTIONS)


def arguments(integers: str, reals: str = "") -> np.dtype:
    """The record that a kernel is called with. Tensors are passed as addresses."""
    fields = [(name, "i8") for name in integers.split()] + [(name, "f8") for name in reals.split()]
    return np.dtype(fields)


def call(builder: Any, name: str, returns: Any, *values: Any, **options: Any) -> Any:
    kind = ir.FunctionType(returns, [value.type for value in values])
    function = cgutils.get_or_insert_function(builder.module, kind, name)
    return builder.call(function, values, **options)


def cases(builder: Any, value: Any, choices: range, with_rest: bool = False) -> Iterator[Any]:
    """A switch. What is built for a choice runs if `value` equals it, and for None otherwise."""
    done = builder.append_basic_block()
    blocks = {choice: builder.append_basic_block() for choice in [*choices, *[None] * with_rest]}
    switch = builder.switch(value, blocks.get(None, done))
    for choice, block in blocks.items():
        if choice is not None:
            switch.add_case(I64(choice), block)
        builder.position_at_end(block)
        yield choice
        builder.branch(done)
    builder.position_at_end(done)


@intrinsic
def record_at(typer: Any, address: Any, record: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.inttoptr(values[0], context.get_value_type(record.dtype))

    return record.dtype(types.int64, record), build


def _array_view(element: Any) -> Any:
    @intrinsic
    def view(typer: Any, address: Any, shape: Any) -> Any:
        flat = isinstance(shape, types.Integer)
        kind = types.Array(element, 1 if flat else len(shape), "C")

        def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            sizes = [values[1]] if flat else cgutils.unpack_tuple(builder, values[1])
            strides = [I64(element.bitwidth // 8)]
            for size in reversed(sizes[1:]):
                strides.insert(0, builder.mul(strides[0], size))
            array = context.make_array(kind)(context, builder)
            data = builder.inttoptr(values[0], array.data.type)
            context.populate_array(
                array, data=data, shape=sizes, strides=strides, itemsize=strides[-1], meminfo=None
            )
            return array._getvalue()

        sizes = types.int64 if flat else types.UniTuple(types.int64, len(shape))
        return kind(types.int64, sizes), build

    return view


# floats(address, shape) and so on. Unlike `numba.carray`, these work without reference counts.
floats = _array_view(types.float32)
integers = _array_view(types.int64)
words = _array_view(types.int32)
halves = _array_view(types.int16)
octets = _array_view(types.int8)


@intrinsic
def atomic_read(typer: Any, address: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load_atomic(builder.inttoptr(values[0], I64.as_pointer()), "acquire", 8)

    return types.int64(types.int64), build


@intrinsic
def atomic_increment(typer: Any, address: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        counter = builder.inttoptr(values[0], I64.as_pointer())
        return builder.atomic_rmw("add", counter, I64(1), "acq_rel")

    return types.int64(types.int64), build


@intrinsic
def atomic_claim(typer: Any, address: Any, expected: Any) -> Any:
    """Increment a counter if it still holds `expected`, and say whether it did."""

    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        counter = builder.inttoptr(values[0], I64.as_pointer())
        following = builder.add(values[1], I64(1))
        outcome = builder.cmpxchg(counter, values[1], following, "acq_rel", "acquire")
        return builder.extract_value(outcome, 1)

    return types.boolean(types.int64, types.int64), build


@intrinsic
def yield_core(typer: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return call(builder, "sched_yield", I32)

    return types.int32(), build


def _conversion(source: Any, result: Any, convert: Any) -> Any:
    @intrinsic
    def conversion(typer: Any, value: Any) -> Any:
        return result(source), lambda context, builder, _, values: convert(builder, values[0])

    return conversion


def _round_to_bfloat16(builder: Any, value: Any) -> Any:
    bits = builder.bitcast(value, I32)
    odd = builder.and_(builder.lshr(bits, I32(16)), I32(1))
    rounded = builder.add(bits, builder.add(odd, I32(0x7FFF)))
    return builder.trunc(builder.lshr(rounded, I32(16)), I16)


to_bits = _conversion(types.float32, types.int32, lambda b, x: b.bitcast(x, I32))
from_bits = _conversion(types.int32, types.float32, lambda b, x: b.bitcast(x, F32))
to_bfloat16 = _conversion(types.float32, types.int16, _round_to_bfloat16)
from_bfloat16 = _conversion(
    types.int16, types.float32, lambda b, x: b.bitcast(b.shl(b.zext(x, I32), I32(16)), F32)
)
to_float16 = _conversion(
    types.float32, types.int16, lambda b, x: b.bitcast(b.fptrunc(x, ir.HalfType()), I16)
)
from_float16 = _conversion(
    types.int16, types.float32, lambda b, x: b.fpext(b.bitcast(x, ir.HalfType()), F32)
)


@intrinsic
def fma(typer: Any, a: Any, b: Any, c: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return call(builder, "llvm.fmuladd.f32", F32, *values)

    return types.float32(types.float32, types.float32, types.float32), build
