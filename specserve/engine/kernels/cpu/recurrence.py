"""The gated delta rule. A task is one head of one sequence's walk.

A token is the same step as a prompt's row, as a node, and read back from the log, to the bit.
"""

from typing import Any

import numpy as np

from specserve.engine.kernels.cpu.intrinsics import (
    arguments,
    floats,
    fma,
    inline,
    integers,
    kernel,
    record_at,
    reduction,
)
from specserve.engine.kernels.cpu.rowwise import sum_of_squares
from specserve.engine.kernels.cpu.softmax import exp
from specserve.engine.kernels.specs import TAPS
from specserve.engine.kernels.step import BLANK, NONE

RECUR = arguments(
    "x x_stride key_heads heads key_dim value_dim taps decays walks pages out "
    "states state_stride log log_stride entry_stride"
)


def scratch_bytes(state_size: int, channels: int) -> int:
    return 4 * (state_size + 2 * channels + 2)


@reduction
def _dot(x: Any, y: Any) -> Any:
    total = np.float32(0)
    for i in range(len(x)):
        total += x[i] * y[i]
    return total


@inline
def _copy(x: Any, out: Any) -> None:
    for i in range(len(x)):
        out[i] = x[i]


@inline
def _channels(a: Any, head: int, part: int) -> tuple[int, int, int]:
    """Of a head's queries, keys or values: where they start in a row and in the head; how many."""
    first = part * a.key_heads * a.key_dim
    if part == 2:
        return first + head * a.value_dim, 2 * a.key_dim, a.value_dim
    return first + head * a.key_heads // a.heads * a.key_dim, part * a.key_dim, a.key_dim


@kernel
def _convolve(a: Any, head: int, given: Any, past: Any, out: Any) -> None:
    width = 2 * a.key_heads * a.key_dim + a.heads * a.value_dim
    for part in range(3):
        column, first, count = _channels(a, head, part)
        sums, taps = out[first : first + count], floats(a.taps, (TAPS, width))
        for i in range(count):
            sums[i] = 0
        for tap in range(TAPS):
            x, weights = (past[tap] if tap < TAPS - 1 else given)[first:], taps[tap][column:]
            for i in range(count):
                sums[i] = fma(x[i], weights[i], sums[i])
    for i in range(len(out)):
        out[i] /= np.float32(1) + exp(-out[i])
    for tap in range(TAPS - 1):
        _copy(past[tap + 1] if tap < TAPS - 2 else given[: len(out)], past[tap])


@kernel
def _advance(a: Any, head: int, given: Any, mixed: Any, state: Any, out: int) -> None:
    query, key, value = mixed[: a.key_dim], mixed[a.key_dim :], mixed[2 * a.key_dim :]
    key, decays = key[: a.key_dim], floats(a.decays, (2, a.heads))
    to_query = np.float32(1 / np.sqrt((sum_of_squares(query) + 1e-6) * a.key_dim))
    to_key = np.float32(1 / np.sqrt(sum_of_squares(key) + 1e-6))
    gate, time = np.float32(1) / (np.float32(1) + exp(-given[-2])), given[-1] + decays[1, head]
    decay = exp(decays[0, head] * (max(time, np.float32(0)) + np.log1p(exp(-abs(time)))))
    for j in range(a.value_dim):
        row = state[j]
        change = (value[j] - decay * to_key * _dot(row, key)) * gate * to_key
        for i in range(len(row)):
            row[i] = fma(change, key[i], decay * row[i])
    for j in range(a.value_dim if out else 0):
        floats(out, a.value_dim)[j] = to_query * _dot(state[j], query)


@kernel
def recur(record: int, task: int, scratch: int) -> None:
    a = record_at(record, RECUR)
    index, head = divmod(task, a.heads)
    walk, channels = integers(a.walks + index * 3 * 8, 3), 2 * a.key_dim + a.value_dim
    state = floats(scratch, (a.value_dim, a.key_dim))
    past = floats(scratch + state.size * 4, (TAPS - 1, channels))
    whole = floats(scratch, state.size + past.size)
    mixed = floats(scratch + whole.size * 4, channels)
    states = a.states + head * whole.size * 4
    log = a.log + (walk[2] * a.log_stride + head * (channels + 2)) * 4

    for step in range(walk[1]):
        load, row, entry, save, snapshot = integers(a.pages + (walk[0] + step * 5) * 8, 5)
        for i in range(len(whole) if load == BLANK else 0):
            whole[i] = 0
        if load >= 0:
            _copy(floats(states + load * a.state_stride * 4, len(whole)), whole)
        spare = np.int64(scratch + (whole.size + channels) * 4)
        given = floats(spare if entry == NONE else log + entry * a.entry_stride * 4, channels + 2)
        if row != NONE:
            x = floats(a.x + row * a.x_stride * 4, a.x_stride)
            for part in range(3):
                column, first, count = _channels(a, head, part)
                _copy(x[column : column + count], given[first:])
            gates = 2 * a.key_heads * a.key_dim + a.heads * a.value_dim + head
            given[-2], given[-1] = x[gates], x[gates + a.heads]
        _convolve(a, head, given, past, mixed)
        out = 0 if row == NONE else a.out + (row * a.heads + head) * a.value_dim * 4
        _advance(a, head, given, mixed, state, out)
        for slot in (save, snapshot):
            if slot != NONE:
                _copy(whole, floats(states + slot * a.state_stride * 4, len(whole)))
