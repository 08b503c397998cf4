"""Products with quantised weights, and rows of a quantised table. See `weights/packing.py`.

Codes are exact in the activations' type, and scales apply to float32 sums, so no weight is rounded.
"""

import triton
import triton.language as tl

from specserve.engine.kernels.cuda.experts import find_tile

PANEL = 32
_PANEL = tl.constexpr(PANEL)


@triton.jit
def _plane(at, plane, column, kind: tl.constexpr):
    return tl.load(at.to(tl.pointer_type(kind)) + plane * _PANEL + column)


@triton.jit
def _unpack(
    panel,
    group,
    depth,
    column,
    GROUPS: tl.constexpr,
    BITS: tl.constexpr,
    ZERO: tl.constexpr,
    COARSE: tl.constexpr,
    IS_SINGLE: tl.constexpr,
    IS_NESTED: tl.constexpr,
    HAS_OFFSETS: tl.constexpr,
    IS_MX: tl.constexpr = False,
):
    """Codes less the zero, with the scales of their early and late half, and their offsets."""
    group_bytes: tl.constexpr = (2 * IS_NESTED + 4 * BITS) * _PANEL
    span = panel + group // GROUPS * (2 * COARSE * _PANEL + GROUPS * group_bytes)
    fine = span + 2 * COARSE * _PANEL + group % GROUPS * group_bytes
    if IS_SINGLE:
        low = _plane(span, 0, column, tl.int16).to(tl.int32) & 0xFFFF
        high = _plane(span, 1, column, tl.int16).to(tl.int32)
        early = (high << 16 | low).to(tl.float32, bitcast=True)
    elif IS_MX:
        early = (_plane(span, 0, column, tl.int16).to(tl.int32) << 16).to(tl.float32, bitcast=True)
    else:
        early = _plane(span, 0, column, tl.float16).to(tl.float32)
    late, offset = early, tl.zeros_like(early)
    if HAS_OFFSETS:
        offset = _plane(span, COARSE - 1, column, tl.float16).to(tl.float32)
        if IS_SINGLE:
            offset *= -early
    if IS_NESTED:
        second = _plane(fine, 1, column, tl.int8).to(tl.float32)
        early *= _plane(fine, 0, column, tl.int8).to(tl.float32)
        late, offset = late * second, offset * second
        if HAS_OFFSETS:
            late = early

    words, step, byte = fine + 2 * IS_NESTED * _PANEL, depth // 4, depth % 4 * 8
    if BITS == 8:
        codes = _plane(words, step, column, tl.int32) >> byte & 255
    else:
        codes = _plane(words, step // 2, column, tl.int32) >> (byte + step % 2 * 4) & 15
        if BITS > 4:
            at = step * (BITS - 4)
            top = _plane(words, 4 + at // 8, column, tl.int32) >> (byte + at % 8)
            codes |= (top & (1 << BITS - 4) - 1) << 4
    if IS_MX:  # a sign, and a nibble of this table
        size = (tl.zeros_like(codes) + 0x0C864321) << 4 >> (codes & 7) * 4 & 15
        codes = tl.where(codes < 8, size, -size) + ZERO
    return codes - ZERO, early, late, offset


@triton.jit
def _dot(x, weights):
    return tl.dot(x, weights, input_precision="ieee")


@triton.jit(do_not_specialize=["rows", "add"])
def multiply(
    x,
    panels,
    order,
    bias,
    starts,
    out,
    rows,
    outputs,
    out_stride,
    panel_bytes,
    add,
    EXPERTS: tl.constexpr,
    PADDED: tl.constexpr,
    ORDER_STRIDE: tl.constexpr,
    IS_MX: tl.constexpr,
    INPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    AT_ONCE: tl.constexpr,
    IS_FLOAT: tl.constexpr,
    GROUPS: tl.constexpr,
    BITS: tl.constexpr,
    ZERO: tl.constexpr,
    COARSE: tl.constexpr,
    IS_SINGLE: tl.constexpr,
    IS_NESTED: tl.constexpr,
    HAS_OFFSETS: tl.constexpr,
):
    """One panel and ROWS rows. Several groups go at once, to keep enough loads in flight."""
    expert, start, end = 0, tl.program_id(0) * ROWS, rows
    if starts is not None:
        expert, start, end = find_tile(starts, tl.program_id(0), EXPERTS, PADDED, ROWS)
    number = expert * outputs // _PANEL + tl.program_id(1)
    if (start >= end) | (number * _PANEL >= (expert + 1) * outputs):
        return
    panel = panels + number.to(tl.int64) * panel_bytes
    row, column = start + tl.arange(0, ROWS), tl.arange(0, _PANEL)
    depth, sums = tl.arange(0, 32), tl.zeros((AT_ONCE, ROWS, _PANEL), tl.float32)
    for first in range(0, INPUTS // 32, AT_ONCE):
        group = (first + tl.arange(0, AT_ONCE))[:, None, None]
        is_there = (group < INPUTS // 32) & (row < end)[None, :, None]
        group = tl.minimum(group, INPUTS // 32 - 1)
        index = group * 32 + depth[None, None, :]
        if order is not None:
            index = tl.load(order + expert * ORDER_STRIDE + index)
        values = tl.load(x + row[None, :, None] * INPUTS + index, is_there, 0)
        codes, early, late, offset = _unpack(
            panel,
            group,
            depth[None, :, None],
            column[None, None, :],
            GROUPS,
            BITS,
            ZERO,
            COARSE,
            IS_SINGLE,
            IS_NESTED,
            HAS_OFFSETS,
            IS_MX,
        )
        if IS_FLOAT:  # its bits take the same places in a float16, whose exponent's bias is larger
            halves = ((codes & 0x80) << 8 | (codes & 0x7F) << 7).to(tl.int16)
            weights = (halves.to(tl.float16, bitcast=True).to(tl.float32) * 256).to(values.dtype)
        else:
            weights = codes.to(tl.float32).to(values.dtype)
        if IS_NESTED and not HAS_OFFSETS:
            is_early, none = (depth < 16)[None, None, :], tl.zeros_like(values)
            sums += _dot(tl.where(is_early, values, none), weights) * early
            sums += _dot(tl.where(is_early, none, values), weights) * late
        else:
            sums += _dot(values, weights) * early
        if HAS_OFFSETS:
            sums += tl.sum(values.to(tl.float32), 2, keep_dims=True) * offset

    column += number * _PANEL - expert * outputs  # two experts may share a panel
    is_own = (column >= 0) & (column < outputs)
    where = out + row[:, None].to(tl.int64) * out_stride + column[None, :]
    is_wanted, total = (row < end)[:, None] & is_own[None, :], tl.sum(sums, 0)
    if bias is not None:
        total += tl.load(bias + expert * outputs + column, is_own).to(tl.float32)[None, :]
    if add:
        total += tl.load(where, is_wanted, 0).to(tl.float32)
    tl.store(where, total, is_wanted)


@triton.jit
def look_up(
    panels,
    indices,
    out,
    index_stride,
    panel_bytes,
    INPUTS: tl.constexpr,
    AT_ONCE: tl.constexpr,
    GROUPS: tl.constexpr,
    BITS: tl.constexpr,
    ZERO: tl.constexpr,
    COARSE: tl.constexpr,
    IS_SINGLE: tl.constexpr,
    IS_NESTED: tl.constexpr,
    HAS_OFFSETS: tl.constexpr,
):
    token, depth = tl.load(indices + tl.program_id(0) * index_stride), tl.arange(0, 32)[None, :]
    group = (tl.program_id(1) * AT_ONCE + tl.arange(0, AT_ONCE))[:, None]
    codes, early, late, offset = _unpack(
        panels + token // _PANEL * panel_bytes,
        tl.minimum(group, INPUTS // 32 - 1),
        depth,
        token % _PANEL,
        GROUPS,
        BITS,
        ZERO,
        COARSE,
        IS_SINGLE,
        IS_NESTED,
        HAS_OFFSETS,
    )
    values = codes.to(tl.float32) * tl.where(depth < 16, early, late) + offset
    tl.store(out + tl.program_id(0) * INPUTS + group * 32 + depth, values, group < INPUTS // 32)
