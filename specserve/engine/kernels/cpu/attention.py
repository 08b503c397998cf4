"""Paged attention over prompts and trees. A task is one block of rows and a few key heads.

A hidden slot gets weight 0, which changes no sum, and the softmax's total is added up in integers.
So a token's result is the same to the bit as a node of any tree and as part of any prompt.
"""

from typing import Any

import numpy as np

from specserve.engine.kernels.cpu import tile
from specserve.engine.kernels.cpu.cache import LAYOUT, head_of, page_offset
from specserve.engine.kernels.cpu.intrinsics import (
    FLOAT16,
    FLOAT32,
    arguments,
    floats,
    inline,
    integers,
    kernel,
    record_at,
)
from specserve.engine.kernels.cpu.machine import PANEL, TILE_ROWS
from specserve.engine.kernels.cpu.rowwise import soft_cap
from specserve.engine.kernels.cpu.softmax import ONE, exp, exponentiate, largest
from specserve.engine.kernels.step import (
    ANCESTORS,
    END,
    FIRST_ROW,
    POSITION,
    PREFIX,
    ROW_COUNT,
    TABLE,
)

ATTEND = arguments(
    f"{LAYOUT} qkv stride heads rows row_count blocks pages window slopes sinks out "
    "skips_blanks looks_ahead task_heads",
    "scale soft_cap",
)

_LEAD = 3  # pieces, of one head and page each, that prefetching keeps ahead; measured
# A page's heads lie side by side, and memory gives a long run sooner than several short ones. So
# a few heads go through the pages together, while the scores of their queries stay in the cache.
_HEADS, _QUERIES = 4, 16

_float32 = tile.tile_product(tile.Float32())
_float16 = tile.tile_product(tile.Float16())
_bfloat16 = tile.tile_product(tile.BFloat16())


def scratch_bytes(slots: int, head_dim: int) -> int:
    return max(_QUERIES, TILE_ROWS) * 4 * (slots + 2 * head_dim + 4 * PANEL)


def task_heads(kv_heads: int, blocks: int, threads: int) -> int:
    """As many as leave each thread two equal tasks."""
    most = min(_HEADS, blocks * kv_heads // (2 * threads))
    return max((heads for heads in range(2, most + 1) if kv_heads % heads == 0), default=1)


@inline
def _multiply(
    kind: int, x: Any, first: int, steps: int, panel: int, out: Any, column: int, ahead: int
) -> None:
    """out[:, column : column + PANEL] += x[:, first : first + steps] @ panel"""
    rows, start, stride = len(x), np.int64(x.ctypes.data) + first * 4, x.strides[0]
    sums, sums_stride = np.int64(out.ctypes.data) + column * 4, out.strides[0]
    if kind == FLOAT32:
        _float32(rows, steps, start, stride, panel, sums, sums_stride, ahead, PANEL * 4, 0)
    elif kind == FLOAT16:
        _float16(rows, steps, start, stride, panel, sums, sums_stride, ahead, PANEL * 2, 0)
    else:
        _bfloat16(rows, steps, start, stride, panel, sums, sums_stride, ahead, PANEL * 2, 0)


@kernel
def _fill(x: Any, value: float) -> None:
    flat = floats(np.int64(x.ctypes.data), x.size)
    for i in range(len(flat)):
        flat[i] = value


@inline
def _scale(x: Any, factor: Any, out: Any) -> None:
    for i in range(len(x)):
        out[i] = x[i] * factor


@kernel
def _bias_and_mask(a: Any, scores: Any, start: int, end: int, row: Any, head: int) -> None:
    """`scores` belong to the slots from `start` on."""
    if a.soft_cap:
        soft_cap(scores, a.soft_cap)

    position, prefix, ancestors = row[POSITION], row[PREFIX], row[ANCESTORS]
    if a.looks_ahead:
        prefix, ancestors = end, 0
    if a.skips_blanks:
        for i in range(len(scores)):
            scores[i] = scores[i] if scores[i] == scores[i] else -np.inf
    oldest = position - a.window + 1 if a.window else 0
    slope = floats(a.slopes, a.heads)[head] if a.slopes else np.float32(0)
    if a.slopes:
        for i in range(prefix - start):
            scores[i] -= slope * np.float32(position - start - i)
    for i in range(min(oldest, prefix) - start):
        scores[i] = -np.inf
    key_position, slot = prefix, prefix - start
    while ancestors:
        seen = ancestors & 1
        if seen and key_position >= oldest:
            scores[slot] -= slope * np.float32(position - key_position)
        else:
            scores[slot] = -np.inf
        key_position, slot, ancestors = key_position + seen, slot + 1, ancestors >> 1
    _fill(scores[slot:], -np.inf)


@kernel
def _exponentiate(scores: Any, sink: Any) -> Any:
    """Turn scores into weights, and return the factor that makes them and the sink add up to 1."""
    address = np.int64(scores.ctypes.data)
    peak = largest(address, len(scores))
    total = exponentiate(address, len(scores), peak)
    return np.float32(np.nan if total < 0 else ONE / (total + ONE * exp(sink - peak)))


@inline
def _read_in_turn(a: Any, pages: Any, kv_head: int, heads: int, turn: int) -> Any:
    """These heads' keys are read page by page, then their values, and then the next heads' keys."""
    count = len(pages)
    if turn < count:
        return a.keys + page_offset(a, kv_head, pages[turn])
    if turn < 2 * count:
        return a.values + page_offset(a, kv_head, pages[turn - count])
    return a.keys + page_offset(a, kv_head + heads, pages[min(turn - 2 * count, count - 1)])


@inline
def _row_and_head(a: Any, kv_head: int, query: int) -> tuple[int, int]:
    """A key head's queries are numbered by row, and then by head of its group."""
    group = a.heads // a.kv_heads
    return query // group, kv_head * group + query % group


@kernel
def _attend_tile(
    a: Any, block: Any, kv_head: int, heads: int, first: int, count: int, scratch: int
) -> None:
    """Attend with `count` queries from `first` on, for each of `heads` key heads."""
    rows = integers(a.rows, (a.row_count, 5))
    out = floats(a.out, (a.row_count, a.heads, a.head_dim))
    group, kind, scale = a.heads // a.kv_heads, a.element_type, np.float32(a.scale)

    end = block[END] - (block[FIRST_ROW] + block[ROW_COUNT] - 1 - (first + count - 1) // group)
    end = block[END] if a.looks_ahead else end
    first_page = max(0, rows[first // group, PREFIX] - a.window) // PANEL if a.window else 0
    page_count = (end + PANEL - 1) // PANEL - first_page
    pages = integers(a.pages + (block[TABLE] + first_page) * 8, page_count)
    start, lead = first_page * PANEL, (_LEAD + heads - 1) // heads

    width = (a.head_dim + PANEL - 1) // PANEL * PANEL
    queries = floats(scratch, (heads, count, width))
    mixed = floats(scratch + queries.size * 4, (heads, count, width))
    # An odd number of cache lines in a row keeps the rows in different sets of the cache.
    scores = floats(scratch + queries.size * 8, (heads, count, page_count * PANEL + 16))
    _fill(mixed, 0.0)
    _fill(scores, 0.0)
    for own in range(heads):
        for query in range(count):
            row, head = _row_and_head(a, kv_head + own, first + query)
            _scale(head_of(a, row, head), scale, queries[own, query])

    for index in range(page_count):
        keys = a.keys + page_offset(a, kv_head, pages[index])
        ahead, slot = _read_in_turn(a, pages, kv_head, heads, index + lead), index * PANEL
        for own in range(heads):
            at = own * a.head_bytes
            _multiply(kind, queries[own], 0, a.head_dim, keys + at, scores[own], slot, ahead + at)

    factors = floats(scratch, (heads, count))  # the queries are no longer needed
    for own in range(heads):
        for query in range(count):
            row, head = _row_and_head(a, kv_head + own, first + query)
            weights = scores[own, query, : page_count * PANEL]
            _bias_and_mask(a, weights, start, end, rows[row], head)
            sink = floats(a.sinks, a.heads)[head] if a.sinks else np.float32(-np.inf)
            factors[own, query] = _exponentiate(weights, sink)

    for index in range(page_count):
        values, slot = a.values + page_offset(a, kv_head, pages[index]), index * PANEL
        ahead = _read_in_turn(a, pages, kv_head, heads, page_count + index + lead)
        slots = min(PANEL, end - start - slot)
        for own in range(heads):
            for column in range(0, width, PANEL):
                at, sums = own * a.head_bytes + a.head_bytes // width * column, mixed[own]
                _multiply(kind, scores[own], slot, slots, values + at, sums, column, ahead + at)

    for own in range(heads):
        for query in range(count):
            row, head = _row_and_head(a, kv_head + own, first + query)
            _scale(mixed[own, query, : a.head_dim], factors[own, query], out[row, head])


@kernel
def attend(record: int, task: int, scratch: int) -> None:
    a = record_at(record, ATTEND)
    index, start = divmod(task * a.task_heads, a.kv_heads)
    block = integers(a.blocks + index * 4 * 8, 4)
    group, stop = a.heads // a.kv_heads, start + a.task_heads
    first, count = block[FIRST_ROW] * group, block[ROW_COUNT] * group
    if count:
        size, together = tile.tile_size(count), max(1, _QUERIES // count)
        for kv_head in range(start, stop, together):
            heads = min(together, stop - kv_head)
            for done in range(0, count, size):
                queries = min(size, count - done)
                _attend_tile(a, block, kv_head, heads, first + done, queries, scratch)
