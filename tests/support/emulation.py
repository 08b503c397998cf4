"""A pytest plugin that runs another processor's kernels on this one.

They are shaped for the features in EMULATED_FEATURES, and compiled for this processor. Each special
instruction becomes a function in plain LLVM, which does what the maker's manual says.
"""

import functools
import importlib
import os
import sys
from unittest import mock

from llvmlite import ir
from numba.core import config

from specserve.engine.kernels.cpu import intrinsics
from specserve.engine.kernels.cpu.intrinsics import F32, I8, I16, I32

_call = intrinsics.call


def _every(builder, vector, element, first, step):
    count = vector.type.count * _width(vector.type.element) // element.width
    lanes, picks = builder.bitcast(vector, ir.VectorType(element, count)), range(first, count, step)
    return builder.shuffle_vector(lanes, lanes, ir.VectorType(I32, len(picks))([*picks]))


def _width(element):
    return 16 if str(element) == "bfloat" else element.width


def _products(builder, result, element, a, b, is_signed=True):
    """Of the narrow lanes that make up each lane of the result. Those of `b` are signed."""
    step, widen = result.element.width // element.width, builder.sext if is_signed else builder.zext
    for first in range(step):
        x, y = (_every(builder, vector, element, first, step) for vector in (a, b))
        yield builder.mul(widen(x, result), builder.sext(y, result))


def _byte_dot(builder, result, total, a, b, is_signed):
    return functools.reduce(builder.add, _products(builder, result, I8, a, b, is_signed), total)


def _pmaddwd(builder, result, a, b):
    return builder.add(*_products(builder, result, I16, a, b))


def _pmaddubsw(builder, result, a, b):
    products = _products(builder, result, I8, a, b, is_signed=False)
    return _call(builder, f"llvm.sadd.sat.v{result.count}i16", result, *products)


def _dpbf16ps(builder, result, total, a, b):
    words = ir.VectorType(I32, 16)
    for first in (1, 0):
        halves = (builder.zext(_every(builder, v, I16, first, 2), words) for v in (a, b))
        x, y = (builder.bitcast(builder.shl(h, words(16)), ir.VectorType(F32, 16)) for h in halves)
        total = _call(builder, "llvm.fmuladd.v16f32", result, x, y, total)
    return total


def _look_up(builder, result, table, picks, span):
    found = result(None)
    for lane in range(result.count):
        pick = builder.extract_element(picks, I32(lane))
        at = builder.add(builder.and_(pick, I8(span - 1)), I8(lane // span * span))
        value = builder.extract_element(table, at)
        if span == 16:
            value = builder.select(builder.icmp_signed("<", pick, I8(0)), I8(0), value)
        found = builder.insert_element(found, value, I32(lane))
    return found


_INSTRUCTIONS = {
    "llvm.x86.avx512.vpdpbusd.256": functools.partial(_byte_dot, is_signed=False),
    "llvm.x86.avx512.vpdpbusd.512": functools.partial(_byte_dot, is_signed=False),
    "llvm.x86.avx512.pmaddw.d.512": _pmaddwd,
    "llvm.x86.avx512.pmaddubs.w.512": _pmaddubsw,
    "llvm.x86.avx512bf16.dpbf16ps.512": _dpbf16ps,
    "llvm.x86.avx512.pshuf.b.512": functools.partial(_look_up, span=16),
    "llvm.x86.avx512.permvar.qi.512": functools.partial(_look_up, span=64),
    "llvm.aarch64.neon.sdot.v4i32.v16i8": functools.partial(_byte_dot, is_signed=True),
}


def _emulating_call(builder, name, returns, *values, **options):
    if emulate := _INSTRUCTIONS.get(name):
        name = name.replace("llvm", "emulated")
        if name not in builder.module.globals:
            kind = ir.FunctionType(returns, [value.type for value in values])
            function = ir.Function(builder.module, kind, name)
            function.linkage = "internal"
            function.attributes.add("noinline")  # or compiling would take much longer
            body = ir.IRBuilder(function.append_basic_block())
            body.ret(emulate(body, returns, *function.args))
    return _call(builder, name, returns, *values, **options)


intrinsics.call = _emulating_call
with mock.patch.object(config, "CPU_FEATURES", os.environ["EMULATED_FEATURES"]):
    assert "specserve.engine.kernels.cpu.machine" not in sys.modules
    importlib.import_module("specserve.engine.kernels.cpu.machine")
# It asks for one register that holds the whole vector.
importlib.import_module("specserve.engine.kernels.cpu.dots")._pin = lambda builder, value: value
