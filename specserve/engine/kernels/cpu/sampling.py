"""Filters a row of logits and ranks its tokens under Gumbel noise, without sorting."""

import math
from typing import Any

import numpy as np

from specserve.engine.kernels.cpu.intrinsics import (
    arguments,
    floats,
    fma,
    from_bits,
    halves,
    inline,
    integers,
    kernel,
    record_at,
    reduction,
    to_bits,
)
from specserve.engine.kernels.cpu.softmax import exp, largest
from specserve.engine.kernels.splitmix import GOLDEN, mix

MASK = arguments("logits stride width rows bits words")
RANK = arguments("logits stride width settings keys count tokens scores probabilities normalisers")
_LOWEST, _NEVER = np.finfo(np.float32).min, np.float32(-np.inf)
_RUN = 256  # tokens that one comparison can rule out


def scratch_bytes(width: int) -> int:
    return 2 * 4 * width


@kernel
def mask(record: int, task: int, scratch: int) -> None:
    a = record_at(record, MASK)
    logits = floats(a.logits + integers(a.rows + task * 8, 1)[0] * a.stride * 4, a.width)
    bits = halves(a.bits + task * a.words * 4, a.words * 2)
    for start in range(0, a.width, 16):
        word, run = bits[start // 16], logits[start : start + 16]
        for bit in range(len(run)):
            run[bit] = run[bit] if word >> bit & 1 else -np.inf


@inline
def _hash(key: int, token: int) -> Any:
    """The bits behind `noise.uniform`."""
    return mix(np.uint64(key) + np.uint64(token) * GOLDEN)


@inline
def _flip(bits: int) -> int:
    """Maps the bits of floats to integers in the floats' order, and back."""
    return bits ^ 0x7FFFFFFF if bits < 0 else bits


@reduction
def _mass(logits: Any, weights: Any, floor: Any) -> float:
    total: Any = 0.0
    for i in range(len(logits)):
        weight = weights[i]
        total += weight if logits[i] >= floor else np.float32(0)
    return total


@kernel
def _highest_floor(logits: Any, weights: Any, needed: float, floor: Any, peak: Any) -> Any:
    """The highest logit, from `floor` up, at and above which the weights add up to `needed`."""
    low, high = _flip(np.int64(to_bits(floor))), _flip(np.int64(to_bits(peak)))
    while low < high:
        middle = (low + high + 1) >> 1
        if _mass(logits, weights, from_bits(_flip(middle))) >= needed:
            low = middle
        else:
            high = middle - 1
    return from_bits(_flip(low))


@kernel
def _filter(logits: Any, settings: Any, peak: Any, scratch: int) -> tuple[Any, float]:
    """Apply top-k, top-p and min-p in that order. Return the floor and the weight above it."""
    temperature, top_k, top_p, min_p = settings[0], settings[1], settings[2], settings[3]
    weights, floor = floats(scratch, len(logits)), np.float32(_LOWEST)
    if 0 < top_k < len(logits):
        for i in range(len(logits)):
            weights[i] = 1
        floor = _highest_floor(logits, weights, np.float64(top_k), floor, peak)
    inverse = np.float32(1) / temperature
    for i in range(len(logits)):
        weights[i] = exp((logits[i] - peak) * inverse)
    if top_p < 1:
        total = _mass(logits, weights, floor)
        # Tokens this light cannot be in the nucleus, and most are: search only the others.
        negligible, count = np.float32((1 - top_p) * total / len(logits)), 0
        heavy = floats(scratch + len(logits) * 4, len(logits))
        for i in range(len(logits)):
            if weights[i] >= negligible and logits[i] >= floor:
                heavy[count], weights[count] = logits[i], weights[i]
                count += 1
        logits = heavy[:count]
        floor = _highest_floor(logits, weights, top_p * total, floor, peak)
    if min_p > 0:
        floor = max(floor, np.float32(peak + temperature * math.log(min_p)))
    return floor, _mass(logits, weights, floor)


@kernel
def _bound(logits: Any, first: int, floor: Any, temperature: float, key: int, out: Any) -> None:
    """What each score stays below, in operations that LLVM can vectorise.

    The noise is below -log(uniform), and a float's bits, read as a number, are just below its log.
    """
    if not temperature:
        for i in range(len(logits)):
            out[i] = logits[i] if logits[i] >= floor else _NEVER
        return
    scale = np.float32(temperature * math.log(2))
    for i in range(len(logits)):
        uniform = np.float32(np.int32(_hash(key, first + i) >> np.uint64(40)))  # times 2**24
        halvings = fma(np.float32(to_bits(uniform)), -(2.0**-23), 127 + 24 + 0.001)
        out[i] = fma(halvings, scale, logits[i]) if logits[i] >= floor else _NEVER


@kernel
def _find(values: Any, value: Any) -> int:
    first = np.int32(_RUN)
    for i in range(len(values)):
        first = min(first, np.int32(i) if values[i] == value else np.int32(_RUN))
    return int(first)


@inline
def _insert(tokens: Any, scores: Any, token: int, score: Any) -> None:
    place = len(tokens)
    while place and (score, -token) > (scores[place - 1], -tokens[place - 1]):
        if place < len(tokens):
            tokens[place], scores[place] = tokens[place - 1], scores[place - 1]
        place -= 1
    if place < len(tokens):
        tokens[place], scores[place] = token, score


@kernel
def _select(
    logits: Any, floor: Any, temperature: float, key: int, tokens: Any, scores: Any, scratch: int
) -> None:
    """Only a token whose bound could earn it a place has its noise worked out."""
    for place in range(len(tokens)):
        tokens[place], scores[place] = 0, -np.inf
    for start in range(0, len(logits), _RUN):
        run = logits[start : start + _RUN]
        best = largest(np.int64(run.ctypes.data), len(run))
        if best < floor or best + temperature * 29 < scores[-1]:  # the noise stays below 29
            continue
        bounds = floats(scratch, len(run))
        _bound(run, start, floor, temperature, key, bounds)
        best = largest(scratch, len(run))
        while best >= scores[-1] and best > _NEVER:
            at = _find(bounds, best)
            score, bounds[at] = run[at], _NEVER
            if temperature:
                uniform = ((_hash(key, start + at) >> np.uint64(24)) + 0.5) / 2.0**40
                score = np.float32(score - temperature * math.log(-math.log1p(-uniform)))
            _insert(tokens, scores, start + at, score)
            best = largest(scratch, len(run))


@kernel
def rank(record: int, row: int, scratch: int) -> None:
    a = record_at(record, RANK)
    logits = floats(a.logits + row * a.stride * 4, a.width)
    settings, key = floats(a.settings + row * 16, 4), integers(a.keys + row * 8, 1)[0]
    tokens = integers(a.tokens + row * a.count * 8, a.count)
    scores = floats(a.scores + row * a.count * 4, a.count)
    probabilities = floats(a.probabilities + row * a.count * 4, a.count)
    normalisers = floats(a.normalisers + row * 12, 3)

    temperature = np.float64(settings[0])
    peak = largest(np.int64(logits.ctypes.data), a.width)
    floor, total = np.float32(_LOWEST), 1.0
    if temperature:
        floor, total = _filter(logits, settings, peak, scratch)
    _select(logits, floor, temperature, key, tokens, scores, scratch)
    for place in range(a.count):
        if scores[place] == -np.inf:
            probabilities[place] = 0
        elif temperature:
            probabilities[place] = math.exp((logits[tokens[place]] - peak) / temperature) / total
        else:
            probabilities[place] = place == 0
    normalisers[0], normalisers[1], normalisers[2] = floor, peak, total
