"""Keys and values, stored as the panels that attention multiplies. A page is PANEL slots.

For one head, a page of keys is a panel [head_dim, slot], and a page of values is a panel
[slot, PANEL dimensions] for every PANEL dimensions.
"""

from typing import Any

import numpy as np

from specserve.engine.kernels.cpu.intrinsics import (
    BFLOAT16,
    FLOAT16,
    FLOAT32,
    arguments,
    floats,
    halves,
    inline,
    integers,
    kernel,
    macro,
    record_at,
    to_bfloat16,
    to_float16,
)
from specserve.engine.kernels.cpu.machine import PANEL
from specserve.engine.kernels.cpu.rowwise import normalise
from specserve.engine.kernels.step import ADDRESS, POSITION

# `keys` and `values` point at one layer's first head in page 0.
LAYOUT = "keys values element_type page_bytes head_bytes kv_heads head_dim"


@inline
def page_offset(a: Any, head: int, page: int) -> int:
    return int(page * a.page_bytes + head * a.head_bytes)


@macro
def head_of(a: Any, row: int, head: int) -> Any:
    """In `qkv`, where the keys' heads follow the queries', and the values' follow those."""
    return floats(a.qkv + (row * a.stride + head * a.head_dim) * 4, a.head_dim)


@inline
def _column(element_type: int, column: int) -> int:
    """Where a column lies in a row of a panel: see `tile.BFloat16`."""
    half = PANEL // 2
    return column % half * 2 + column // half if element_type == BFLOAT16 else column


@inline
def _key_index(element_type: int, offset: int, dimension: int) -> int:
    return dimension * PANEL + _column(element_type, offset)


@inline
def _value_index(element_type: int, offset: int, dimension: int) -> int:
    return (dimension // PANEL * PANEL + offset) * PANEL + _column(element_type, dimension % PANEL)


@kernel
def _narrow(element_type: int, x: Any, out: Any) -> None:
    if element_type == FLOAT16:
        for i in range(len(x)):
            out[i] = to_float16(x[i])
    else:
        for i in range(len(x)):
            out[i] = to_bfloat16(x[i])


@kernel
def _write(kind: int, offset: int, key: Any, value: Any, keys: Any, values: Any) -> None:
    column = _key_index(kind, offset, 0)
    for i in range(len(key)):
        keys[np.uint64(column + i * PANEL)] = key[i]
    for first in range(0, len(value), PANEL):
        part, out = value[first : first + PANEL], values[_value_index(kind, offset, first) :]
        if kind == BFLOAT16:
            for i in range(len(part)):
                out[np.uint64(_column(BFLOAT16, i))] = part[i]
        else:
            for i in range(len(part)):
                out[i] = part[i]


@kernel
def _rotate(x: Any, angles: Any) -> None:
    half = len(x) // 2
    low, high, cosines, sines = x[:half], x[half:], angles[:half], angles[half:]
    for i in range(half):
        first, second = low[i], high[i]
        low[i] = first * cosines[i] - second * sines[i]
        high[i] = second * cosines[i] + first * sines[i]


@kernel
def _fits(element_type: int, key: Any, value: Any) -> bool:
    limit, fits = np.float32(65520 if element_type == FLOAT16 else 3.39e38), True
    for i in range(len(key)):
        fits &= (abs(key[i]) < limit) & (abs(value[i]) < limit)
    return fits


STORE = arguments(
    f"{LAYOUT} qkv stride heads rows row_count rotary rotated head_norms norms is_shared", "eps"
)


@kernel
def store(record: int, kv_head: int, scratch: int) -> None:
    """Normalise and rotate the queries and keys of one group of heads, and cache its rows."""
    a = record_at(record, STORE)
    rows = integers(a.rows, (a.row_count, 5))
    group, element_type = a.heads // a.kv_heads, a.element_type
    size = a.head_bytes // (4 if element_type == FLOAT32 else 2)
    norms = floats(a.head_norms, (a.norms, a.head_dim))
    for row in range(a.row_count):
        key = head_of(a, row, a.heads + kv_head)
        value = head_of(a, row, a.heads + a.kv_heads + kv_head)
        for member in range(group if a.is_shared else group + 1):
            is_key = np.int64(member == group)
            x = key if is_key else head_of(a, row, kv_head * group + member)
            if a.head_norms:
                normalise(x, norms[is_key], a.eps, x)
            if a.rotary:
                angles = floats(a.rotary + rows[row, POSITION] * a.rotated * 4, a.rotated)
                _rotate(x[: a.rotated], angles)
        if rows[row, ADDRESS] < 0 or a.is_shared:
            continue
        if a.norms > 2:
            normalise(value, norms[2], a.eps, value)
        page, offset = divmod(rows[row, ADDRESS], PANEL)
        keys = a.keys + page_offset(a, kv_head, page)
        values = a.values + page_offset(a, kv_head, page)
        if not _fits(element_type, key, value):
            # Rows that cannot see this slot still multiply its value by 0, so that must be finite.
            # Those that see it learn of the overflow from the key.
            for i in range(len(key)):
                key[i], value[i] = np.nan, 0
        if element_type == FLOAT32:
            _write(element_type, offset, key, value, floats(keys, size), floats(values, size))
        else:
            narrow = halves(scratch, (2, len(key)))
            _narrow(element_type, key, narrow[0])
            _narrow(element_type, value, narrow[1])
            pages = halves(keys, size), halves(values, size)
            _write(element_type, offset, narrow[0], narrow[1], pages[0], pages[1])


@inline
def _copy(element_type: int, source: int, source_index: int, to: int, to_index: int) -> None:
    if element_type == FLOAT32:
        floats(to + to_index * 4, 1)[0] = floats(source + source_index * 4, 1)[0]
    else:
        halves(to + to_index * 2, 1)[0] = halves(source + source_index * 2, 1)[0]


MOVE = arguments(f"{LAYOUT} pairs pair_count")


@kernel
def move(record: int, layer: int, scratch: int) -> None:
    a = record_at(record, MOVE)
    pairs, kind = integers(a.pairs, (2, a.pair_count)), a.element_type
    for head in range(layer * a.kv_heads, (layer + 1) * a.kv_heads):
        for pair in range(a.pair_count):
            old_page, old = divmod(pairs[0, pair], PANEL)
            new_page, new = divmod(pairs[1, pair], PANEL)
            source, to = page_offset(a, head, old_page), page_offset(a, head, new_page)
            keys, values = a.keys, a.values
            for i in range(a.head_dim):
                old_index, new_index = _key_index(kind, old, i), _key_index(kind, new, i)
                _copy(kind, keys + source, old_index, keys + to, new_index)
                old_index, new_index = _value_index(kind, old, i), _value_index(kind, new, i)
                _copy(kind, values + source, old_index, values + to, new_index)
