"""A mixture of experts, with no wait for the host: each program finds its own part of the work."""

import triton
import triton.language as tl

from specserve.engine.kernels import step

_ADDRESS = tl.constexpr(step.ADDRESS)


@triton.jit
def choose(
    scores,
    scales,
    chosen,
    weights,
    EXPERTS: tl.constexpr,
    PADDED: tl.constexpr,
    CHOICES: tl.constexpr,
    NORMALISES: tl.constexpr,
):
    """Grid: rows."""
    row, experts = tl.program_id(0), tl.arange(0, PADDED)
    given = tl.load(scores + row * EXPERTS + experts, experts < EXPERTS, other=-float("inf"))
    left, turns = given, tl.full([PADDED], -1, tl.int32)
    for choice in tl.static_range(CHOICES):
        best = tl.minimum(tl.argmax(left, 0), EXPERTS - 1)  # whatever it makes of a NaN
        tl.store(chosen + row * CHOICES + choice, best)
        left = tl.where(experts == best, -float("inf"), left)
        turns = tl.where(experts == best, choice, turns)
    shares = tl.exp(given - tl.max(given))
    shares /= tl.sum(tl.where(turns >= 0, shares, 0) if NORMALISES else shares)
    if scales is not None:
        shares *= tl.load(scales + experts, experts < EXPERTS)
    tl.store(weights + row * CHOICES + turns, shares, turns >= 0)


@triton.jit
def _choices(chosen, rows, index, count, CHOICES: tl.constexpr, NOBODY: tl.constexpr):
    is_real = tl.load(rows + index // CHOICES * 5 + _ADDRESS, index < count, other=-1) >= 0
    return tl.load(chosen + index, is_real, other=NOBODY)


@triton.jit(do_not_specialize=["rows", "count"])
def group(
    chosen,
    rows,
    places,
    sources,
    starts,
    count,
    EXPERTS: tl.constexpr,
    CHOICES: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Grid: experts, and one more that takes the rows of padding."""
    expert, start = tl.program_id(0), 0
    for first in range(0, count, BLOCK):
        given = _choices(chosen, rows, first + tl.arange(0, BLOCK), count, CHOICES, EXPERTS)
        start += tl.sum((given < expert).to(tl.int32))
    tl.store(starts + expert, start)
    for first in range(0, count, BLOCK):
        index = first + tl.arange(0, BLOCK)
        given = _choices(chosen, rows, index, count, CHOICES, EXPERTS)
        is_own = (given == expert) & (index < count)
        place = start + tl.cumsum(is_own.to(tl.int32), 0) - 1
        tl.store(places + index, tl.where(expert < EXPERTS, place, -1), is_own)
        tl.store(sources + place, index // CHOICES, is_own)
        start += tl.sum(is_own.to(tl.int32))


@triton.jit
def find_tile(starts, tile, EXPERTS: tl.constexpr, PADDED: tl.constexpr, ROWS: tl.constexpr):
    """A tile's expert, its first row, and the end of that expert's rows. Past the last, zeros."""
    experts = tl.arange(0, PADDED)
    firsts = tl.load(starts + experts, experts < EXPERTS, other=0).to(tl.int32)
    ends = tl.load(starts + experts + 1, experts < EXPERTS, other=0).to(tl.int32)
    tiles = (ends - firsts + ROWS - 1) // ROWS
    within = tile - (tl.cumsum(tiles, 0) - tiles)
    is_it = ((within >= 0) & (within < tiles)).to(tl.int32)
    return tl.sum(is_it * experts), tl.sum(is_it * (firsts + within * ROWS)), tl.sum(is_it * ends)


@triton.jit
def multiply(
    x,
    weight,
    bias,
    starts,
    out,
    out_stride,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    EXPERTS: tl.constexpr,
    PADDED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
):
    """Grid: blocks of columns, tiles of rows. For dense weights."""
    expert, first, end = find_tile(starts, tl.program_id(1), EXPERTS, PADDED, ROWS)
    if first >= end:
        return
    row, column = first + tl.arange(0, ROWS), tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    own = expert.to(tl.int64) * OUTPUTS + tl.minimum(column, OUTPUTS - 1)
    x += tl.minimum(row, end - 1)[:, None] * INPUTS
    weight += own[None, :] * INPUTS
    sums = tl.zeros([ROWS, COLUMNS], tl.float32)
    for done in range(0, INPUTS, DEPTH):
        depth = done + tl.arange(0, DEPTH)
        values = tl.load(x + depth[None, :], depth[None, :] < INPUTS, other=0)
        weights = tl.load(weight + depth[:, None], depth[:, None] < INPUTS, other=0)
        sums = tl.dot(values, weights, sums, input_precision="ieee")
    if bias is not None:
        sums += tl.load(bias + own).to(tl.float32)[None, :]
    is_wanted = (row < end)[:, None] & (column < OUTPUTS)[None, :]
    tl.store(out + row[:, None] * out_stride + column[None, :], sums, is_wanted)


@triton.jit
def mix(
    x,
    places,
    weights,
    out,
    ADD: tl.constexpr,
    CHOICES: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Grid: rows, blocks of columns."""
    row, columns = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside, total = columns < WIDTH, tl.zeros([BLOCK], tl.float32)
    if ADD:
        total += tl.load(out + row * WIDTH + columns, inside).to(tl.float32)
    for choice in tl.static_range(CHOICES):
        place = row * CHOICES + choice
        weight = tl.load(weights + place).to(tl.float32)
        if places is not None:
            place = tl.load(places + place)
        given = tl.load(x + place * WIDTH + columns, tl.where(place >= 0, inside, False), other=0)
        total += weight * given.to(tl.float32)
    tl.store(out + row * WIDTH + columns, total, inside)
