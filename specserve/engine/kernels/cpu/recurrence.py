"""The gated delta rule. A task is one head of one sequence's walk.

A token is the same step as a prompt's row, as a node, and read back from the log, to the bit.
"""

from typing import Any

import numpy as np

from specserve.engine.kernels.cpu.delta import delta_step
from specserve.engine.kernels.cpu.intrinsics import (
    arguments,
    floats,
    fma,
    inline,
    integers,
    kernel,
    record_at,
)
from specserve.engine.kernels.cpu.rowwise import dot
from specserve.engine.kernels.cpu.softmax import exp
from specserve.engine.kernels.specs import TAPS
from specserve.engine.kernels.step import BLANK, NONE

RECUR = arguments(
    "x x_stride key_heads heads key_dim value_dim taps decays walks pages out "
    "states state_stride log log_stride entry_stride"
)

_PANEL = 32  # columns whose sums fill half of AVX2's registers. Those left over go one by one.
_step_panel, _step_column = delta_step(_PANEL), delta_step(1)


def scratch_bytes(state_size: int, channels: int) -> int:
    return 4 * (state_size + 2 * channels + 2)


@inline
def _normalise(x: Any, divisor: int) -> None:
    factor = np.float32(1 / np.sqrt((dot(x, x) + 1e-6) * divisor))
    for i in range(len(x)):
        x[i] *= factor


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
            x, weights = (
                (past[tap * len(out) :] if tap < TAPS - 1 else given)[first:],
                taps[tap][column:],
            )
            for i in range(count):
                sums[i] = fma(x[i], weights[i], sums[i])
    for i in range(len(out)):
        out[i] /= np.float32(1) + exp(-out[i])
    _copy(past[len(out) :], past)
    _copy(given[: len(out)], past[-len(out) :])


@kernel
def _advance(a: Any, head: int, given: Any, mixed: int, old: int, new: int, out: int) -> None:
    """Take a token into the state at `old`, and put the result at `new` unless that is 0."""
    depth, decays = a.key_dim, floats(a.decays, (2, a.heads))
    query, key, value = mixed, mixed + depth * 4, mixed + depth * 8
    _normalise(floats(query, depth), depth)
    _normalise(floats(key, depth), 1)
    overlap = dot(floats(query, depth), floats(key, depth))
    gate, time = np.float32(1) / (np.float32(1) + exp(-given[-2])), given[-1] + decays[1, head]
    decay = exp(decays[0, head] * (max(time, np.float32(0)) + np.log1p(exp(-abs(time)))))
    done = 0
    while done < a.value_dim:
        at = done * 4
        before, after = old + at * depth, new + at * depth if new else 0
        operands = (depth, before, after, query, key, value + at, out + at, decay, gate, overlap)
        if done + _PANEL <= a.value_dim:
            _step_panel(*operands)
            done += _PANEL
        else:
            _step_column(*operands)
            done += 1


@inline
def _take_inputs(a: Any, head: int, row: int, given: Any) -> None:
    x = floats(a.x + row * a.x_stride * 4, a.x_stride)
    for part in range(3):
        column, first, count = _channels(a, head, part)
        _copy(x[column : column + count], given[first:])
    gates = 2 * a.key_heads * a.key_dim + a.heads * a.value_dim + head
    given[-2], given[-1] = x[gates], x[gates + a.heads]


@kernel
def recur(record: int, task: int, scratch: int) -> None:
    """A state is read where it lies, and written straight to where it is saved."""
    a = record_at(record, RECUR)
    index, head = divmod(task, a.heads)
    walk, channels = integers(a.walks + index * 3 * 8, 3), 2 * a.key_dim + a.value_dim
    lines, cells = integers(a.pages + walk[0] * 8, (walk[1], 5)), a.value_dim * a.key_dim
    past = floats(scratch + cells * 4, (TAPS - 1) * channels)
    size = cells + len(past)
    mixed, spare = scratch + size * 4, scratch + (size + channels) * 4
    states = a.states + head * size * 4
    log = a.log + (walk[2] * a.log_stride + head * (channels + 2)) * 4

    state = scratch
    for step in range(len(lines)):
        load, row, entry, save, snapshot = lines[step]
        if load == BLANK:
            state = scratch
            floats(state, size)[:] = 0
        elif load != NONE:
            state = states + load * a.state_stride * 4
            _copy(floats(state + cells * 4, len(past)), past)
        given = floats(spare if entry == NONE else log + entry * a.entry_stride * 4, channels + 2)
        if row != NONE:
            _take_inputs(a, head, row, given)
        _convolve(a, head, given, past, floats(mixed, channels))

        goes_on = snapshot != NONE or (step + 1 < len(lines) and lines[step + 1, 0] == NONE)
        new = states + save * a.state_stride * 4 if save != NONE else scratch if goes_on else 0
        out = spare if row == NONE else a.out + (row * a.heads + head) * a.value_dim * 4
        _advance(a, head, given, mixed, state, new, out)
        state = new
        if snapshot != NONE:
            _copy(floats(state, cells), floats(states + snapshot * a.state_stride * 4, cells))
        for slot in (save, snapshot):
            if slot != NONE:
                _copy(past, floats(states + (slot * a.state_stride + cells) * 4, len(past)))
