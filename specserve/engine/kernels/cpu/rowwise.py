"""The small steps between matrix products. A task is one row."""

from typing import Any

import numpy as np

from specserve.engine.kernels.cpu.intrinsics import (
    FLOAT16,
    FLOAT32,
    arguments,
    floats,
    from_bfloat16,
    from_float16,
    halves,
    inline,
    integers,
    kernel,
    record_at,
    reduction,
)
from specserve.engine.kernels.cpu.softmax import exp

GATHER = arguments("table element_type width indices index_stride out")


@kernel
def gather(record: int, row: int, scratch: int) -> None:
    a = record_at(record, GATHER)
    start = integers(a.indices + row * a.index_stride * 8, 1)[0] * a.width
    wide, narrow = floats(a.table + start * 4, a.width), halves(a.table + start * 2, a.width)
    out, element_type = floats(a.out + row * a.width * 4, a.width), a.element_type
    for i in range(len(out)):
        if element_type == FLOAT32:
            out[i] = wide[i]
        elif element_type == FLOAT16:
            out[i] = from_float16(narrow[i])
        else:
            out[i] = from_bfloat16(narrow[i])


@reduction
def dot(x: Any, y: Any) -> Any:
    total = np.float32(0)
    for i in range(len(x)):
        total += x[i] * y[i]
    return total


@inline
def _inverse_rms(x: Any, eps: float) -> Any:
    return np.float32(1 / np.sqrt(dot(x, x) / len(x) + eps))


@kernel
def normalise(x: Any, weight: Any, eps: float, out: Any) -> None:
    scale = _inverse_rms(x, eps)
    for i in range(len(x)):
        out[i] = x[i] * scale * weight[i]


RMS_NORM = arguments("x weight width out add", "eps")


@kernel
def rms_norm(record: int, row: int, scratch: int) -> None:
    a = record_at(record, RMS_NORM)
    offset, weight = row * a.width * 4, floats(a.weight, a.width)
    x, out = floats(a.x + offset, a.width), floats(a.out + offset, a.width)
    if not a.add:
        normalise(x, weight, a.eps, out)
        return
    scale = _inverse_rms(x, a.eps)
    for i in range(len(x)):
        out[i] += x[i] * scale * weight[i]


@kernel
def soft_cap(x: Any, limit: float) -> None:
    """x = limit * tanh(x / limit)"""
    cap, twice_inverse = np.float32(limit), np.float32(2 / limit)
    for i in range(len(x)):
        capped = cap - (cap + cap) / (exp(x[i] * twice_inverse) + np.float32(1))
        x[i] = capped if x[i] == x[i] else x[i]


SCALE = arguments("x width soft_cap", "factor")


@kernel
def scale(record: int, row: int, scratch: int) -> None:
    a = record_at(record, SCALE)
    x, factor = floats(a.x + row * a.width * 4, a.width), np.float32(a.factor)
    if a.soft_cap:
        soft_cap(x, a.factor)
        return
    for i in range(len(x)):
        x[i] *= factor


GATED = arguments("gate gate_stride up up_stride width out is_bare", "linear cubic limit offset")


@kernel
def gated(record: int, row: int, scratch: int) -> None:
    a = record_at(record, GATED)
    gates = floats(a.gate + row * a.gate_stride * 4, a.width)
    ups, out = (
        floats(a.up + row * a.up_stride * 4, a.width),
        floats(a.out + row * a.width * 4, a.width),
    )
    linear, cubic, is_bare = np.float32(a.linear), np.float32(a.cubic), a.is_bare
    limit, offset, one = np.float32(a.limit), np.float32(a.offset), np.float32(1)
    for i in range(len(out)):
        gate, up = limit if gates[i] > limit else gates[i], limit if ups[i] > limit else ups[i]
        share = (one if is_bare else gate) / (one + exp(-gate * (linear + cubic * gate * gate)))
        out[i] = share * ((-limit if up < -limit else up) + offset)
