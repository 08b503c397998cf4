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
def sum_of_squares(x: Any) -> Any:
    total = np.float32(0)
    for i in range(len(x)):
        total += x[i] * x[i]
    return total


@kernel
def normalise(x: Any, weight: Any, eps: float, out: Any) -> None:
    scale = np.float32(1 / np.sqrt(sum_of_squares(x) / len(x) + eps))
    for i in range(len(x)):
        out[i] = x[i] * scale * weight[i]


RMS_NORM = arguments("x weight width out", "eps")


@kernel
def rms_norm(record: int, row: int, scratch: int) -> None:
    a = record_at(record, RMS_NORM)
    offset = row * a.width * 4
    x, out = floats(a.x + offset, a.width), floats(a.out + offset, a.width)
    normalise(x, floats(a.weight, a.width), a.eps, out)


SWIGLU = arguments("gate_up width out")


@kernel
def swiglu(record: int, row: int, scratch: int) -> None:
    a = record_at(record, SWIGLU)
    both = floats(a.gate_up + row * a.width * 8, (2, a.width))
    gate, up, out = both[0], both[1], floats(a.out + row * a.width * 4, a.width)
    for i in range(len(out)):
        out[i] = gate[i] / (np.float32(1) + exp(-gate[i])) * up[i]
