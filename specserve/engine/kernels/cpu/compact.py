"""bfloat16 panels in 12 bits a weight, with nothing lost. A pass mostly waits for these bytes.

A weight's high byte holds its sign and all but one bit of its exponent. Among trained weights,
nearly all high bytes are one of 16: two signs, and the 8 magnitudes from the largest down. So each
block of steps starts with a table of those, and a step is 64 low bytes and 64 codes of 4 bits.

About one step in a hundred has a weight that is smaller still. It is kept whole, after the blocks,
and its place holds _ESCAPE and the distance to it. Either way, the sums get the very same weights.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from torch import Tensor

from specserve.engine.compiling import compile_cached
from specserve.engine.kernels.cpu import tile
from specserve.engine.kernels.cpu.intrinsics import (
    I8,
    I16,
    I64,
    call,
    halves,
    integers,
    kernel,
)
from specserve.engine.kernels.cpu.machine import HAS_BF16_DOT, HAS_BYTE_LOOKUP
from specserve.engine.kernels.cpu.memory import allocate

_WEIGHTS, _WHOLE_BYTES, _STEP_BYTES = 64, 128, 96  # of a step
_TABLE_BYTES = 64  # 16 entries four times over, so that a lookup need not mask its code
_ESCAPE = -0x7777777777777778  # in place of the first 16 codes; each would mean -0, or nearly
_MOST_ESCAPES = 0.1  # of the steps; with more, as in a pruned model, little would be saved
_BYTES, _WORDS = ir.VectorType(I8, _WEIGHTS), ir.VectorType(I16, _WEIGHTS // 2)
# The weight that each byte of a step belongs to. In this order, one instruction joins 32 of them.
_ORDER = tuple(half * 32 + lane * 8 + i for lane in range(4) for half in (0, 1) for i in range(8))


_BASE: Any = tile.BFloat16Pairs if HAS_BF16_DOT else tile.BFloat16
RUN = _WHOLE_BYTES // _BASE.step_bytes  # of a narrower panel's steps make one here


class Compact(_BASE):
    step_bytes, header_bytes, run = _STEP_BYTES, _TABLE_BYTES, RUN

    def reader(self, builder: Any, header: Any) -> Callable[[Any], list[list[Any]]]:
        table = tile.load(builder, _BYTES, header)

        def read(step: Any) -> list[list[Any]]:
            halves = _read(builder, step, table)
            if RUN == 1:
                return [[builder.bitcast(half, tile.FLOATS) for half in halves]]
            steps = (
                tile.shuffle(builder, h, h, [*range(at, at + 32)]) for h in halves for at in (0, 32)
            )
            return [self.widen(builder, builder.bitcast(step, tile.WORDS)) for step in steps]

        return read


@intrinsic
def expand(typer: Any, steps: Any, weights: Any, header: Any, out: Any) -> Any:
    """Write a block's weights whole."""

    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        weights, header, out = (builder.inttoptr(each, I8.as_pointer()) for each in values[1:])
        table = tile.load(builder, _BYTES, header)
        with cgutils.for_range(builder, values[0]) as (index, _):
            step = builder.gep(weights, [builder.mul(index, I64(_STEP_BYTES))])
            whole = builder.gep(out, [builder.mul(index, I64(_WHOLE_BYTES))])
            for at, half in zip((0, 64), _read(builder, step, table), strict=True):
                where = builder.bitcast(builder.gep(whole, [I64(at)]), _BYTES.as_pointer())
                builder.store(half, where, align=1)
        return context.get_dummy_value()

    return types.void(*[types.int64] * 4), build


def _read(builder: Any, step: Any, table: Any) -> list[Any]:
    """The two halves of a step's 128 bytes."""
    cells = [cgutils.alloca_once(builder, _BYTES) for _ in range(2)]

    def keep(weights: list[Any]) -> None:
        for half, cell in zip(weights, cells, strict=True):
            builder.store(half, cell)

    is_whole = builder.icmp_signed("==", tile.load(builder, I64, step, 64), I64(_ESCAPE))
    with builder.if_else(is_whole, likely=False) as (whole, coded):
        with whole:
            address = builder.gep(step, [tile.load(builder, I64, step)])
            keep([tile.load(builder, _BYTES, address, at) for at in (0, 64)])
            for line in (4, 5):  # the next such steps lie just behind it
                tile.prefetch(builder, builder.gep(address, [I64(64 * line)]))
        with coded:
            keep(_decode(builder, step, table))
    return [builder.load(cell) for cell in cells]


def _decode(builder: Any, step: Any, table: Any) -> list[Any]:
    packed = tile.load(builder, ir.VectorType(I16, 16), step, 64)
    twice = tile.shuffle(builder, packed, packed, [*range(16)] * 2)
    codes = builder.bitcast(builder.lshr(twice, _WORDS([0] * 16 + [4] * 16)), _BYTES)
    if HAS_BYTE_LOOKUP:
        high = call(builder, "llvm.x86.avx512.permvar.qi.512", _BYTES, table, codes)
    else:
        codes, found = builder.and_(codes, _BYTES(15)), []
        for lanes in ([*range(32)], [*range(32, 64)]):
            own = [tile.shuffle(builder, codes, codes, lanes)]
            own.insert(0, tile.shuffle(builder, table, table, [*range(32)]))
            found.append(call(builder, "llvm.x86.avx2.pshuf.b", own[0].type, *own))
        high = tile.shuffle(builder, found[0], found[1], [*range(64)])
    low = tile.load(builder, _BYTES, step)
    picks = [_ORDER.index(weight) + source for weight in range(_WEIGHTS) for source in (0, 64)]
    return [tile.shuffle(builder, low, high, half) for half in (picks[:64], picks[64:])]


@intrinsic
def _encode_step(typer: Any, source: Any, base: Any, out: Any) -> Any:
    """Write a step's bytes, with magnitudes counted from `base`. False if one is below it."""

    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        source, out = (builder.inttoptr(values[index], I8.as_pointer()) for index in (0, 2))
        left, right = (tile.load(builder, _BYTES, source, offset) for offset in (0, 64))
        low, high = (
            tile.shuffle(builder, left, right, [2 * w + b for w in _ORDER]) for b in (0, 1)
        )
        base = tile.splat(builder, builder.trunc(values[1], I8), _WEIGHTS)
        magnitudes = builder.sub(builder.and_(high, _BYTES(0x7F)), base)
        codes = builder.or_(magnitudes, builder.shl(builder.lshr(high, _BYTES(7)), _BYTES(3)))
        first, second = (
            tile.shuffle(builder, codes, codes, [*range(at, at + 32)]) for at in (0, 32)
        )
        packed = builder.or_(first, builder.shl(second, first.type(4)))
        for value, offset in ((low, 0), (packed, 64)):
            where = builder.bitcast(builder.gep(out, [I64(offset)]), value.type.as_pointer())
            builder.store(value, where, align=1)
        is_below = builder.bitcast(builder.icmp_signed("<", magnitudes, _BYTES(0)), I64)
        return builder.icmp_signed("==", is_below, I64(0))

    return types.boolean(types.int64, types.int64, types.int64), build


@kernel
def _lowest_magnitude(weights: Any) -> int:
    """Of the 8 that a table holds, from the largest weight's down."""
    largest = np.int16(0)
    for index in range(len(weights)):
        largest = max(largest, np.int16(weights[index] & 0x7FFF))
    return max(0, (int(largest) >> 8) - 7)


def _encode(panels: int, count: int, steps: int, block: int, out: int, blocks_bytes: int) -> int:
    """Returns how many steps escape. If `blocks_bytes` is 0, it only counts, in one step's room.

    `block` is an argument because Numba's cache would not notice a change to `tile.BLOCK_STEPS`.
    """
    escapes, offset, advance = 0, 0, int(blocks_bytes > 0)
    for panel in range(count):
        for first in range(0, steps, block):
            start, length = panel * steps + first, min(block, steps - first)
            base = _lowest_magnitude(halves(panels + start * _WHOLE_BYTES, length * _WEIGHTS))
            table = integers(out + offset, _TABLE_BYTES // 8)
            for index in range(len(table)):  # 8 magnitudes to a word; odd words are negative
                table[index] = (base + index % 2 * 0x80) * 0x0101010101010101 + 0x0706050403020100
            offset += _TABLE_BYTES * advance

            for step in range(start, start + length):
                source, words = panels + step * _WHOLE_BYTES, integers(out + offset, 12)
                if not _encode_step(source, base, out + offset) or words[8] == _ESCAPE:
                    if advance:
                        words[0], words[8] = blocks_bytes + escapes * _WHOLE_BYTES - offset, _ESCAPE
                        whole = integers(out + offset + words[0], _WHOLE_BYTES // 8)
                        for index in range(len(whole)):
                            whole[index] = integers(source, len(whole))[index]
                    escapes += 1
                offset += _STEP_BYTES * advance
    return escapes


@functools.cache
def _encoder() -> Any:
    return compile_cached(_encode, "i8(i8, i8, i8, i8, i8, i8)", "weight packer")


def compress(panels: Tensor) -> Tensor | None:
    """`panels` is [panels, steps, ...]. None if its weights are not of the usual kind."""
    if panels.shape[1] % RUN:
        return None
    count, steps, block = len(panels), panels.shape[1] // RUN, tile.BLOCK_STEPS // RUN
    room = allocate((_WHOLE_BYTES,), torch.uint8)
    escapes = _encoder()(panels.data_ptr(), count, steps, block, room.data_ptr(), 0)
    if escapes > _MOST_ESCAPES * count * steps:
        return None
    blocks_bytes = count * (steps * _STEP_BYTES + -(-steps // block) * _TABLE_BYTES)
    out = allocate((blocks_bytes + escapes * _WHOLE_BYTES,), torch.uint8)
    _encoder()(panels.data_ptr(), count, steps, block, out.data_ptr(), blocks_bytes)
    return out
