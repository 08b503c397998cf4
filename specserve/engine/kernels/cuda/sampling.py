"""Ranks tokens under Gumbel noise, without sorting.

A row finds the lowest logit that its filters keep, each chunk of it finds its best tokens, and the
row merges them. Nothing is added atomically, so a seed always gives the same tokens.
"""

import torch
import triton
import triton.language as tl

from specserve.protocol import noise

_GOLDEN = tl.constexpr(noise.GOLDEN)
_MIX_1, _MIX_2 = tl.constexpr(noise.MIX_1), tl.constexpr(noise.MIX_2)
_NOTHING = tl.constexpr(-(2**63))
_LOWEST = tl.constexpr(torch.finfo(torch.float32).min)


@triton.jit
def gumbel(key, tokens):
    """The noise that `noise.uniform` defines."""
    x = key.to(tl.uint64) + tokens.to(tl.uint64) * _GOLDEN
    x = (x ^ (x >> 30)) * _MIX_1
    x = (x ^ (x >> 27)) * _MIX_2
    bits = ((x ^ (x >> 31)) >> 24).to(tl.int64)
    uniform = (bits.to(tl.float32) + 0.5) * 2.0**-40
    rest = ((2**40 - 1 - bits).to(tl.float32) + 0.5) * 2.0**-40
    # The winners are the tokens with a tiny uniform, where log(1 - uniform) loses its digits.
    series = 1 + uniform * (1 / 2 + uniform * (1 / 3 + uniform * (1 / 4 + uniform / 5)))
    return -tl.log(tl.where(uniform < 0.05, uniform * series, -tl.log(rest)))


@triton.jit
def _flip(bits):
    """Maps the bits of floats to integers in the floats' order, and back."""
    return tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits)


@triton.jit
def _mass(values, count, floor, peak, inverse, BLOCK: tl.constexpr):
    """The weight of the values that reach `floor`. With an `inverse` of 0, each weighs 1."""
    sums = tl.zeros([BLOCK], tl.float32)
    for start in range(0, count, BLOCK):
        at = start + tl.arange(0, BLOCK)
        x = tl.load(values + at, at < count, other=-float("inf"))
        sums += tl.where(x >= floor, tl.exp((tl.maximum(x, floor) - peak) * inverse), 0)
    return tl.sum(sums)


@triton.jit
def _highest_floor(values, count, needed, floor, peak, inverse, BLOCK: tl.constexpr):
    """The highest value, from `floor` up, at and above which the weights add up to `needed`."""
    low = _flip(floor.to(tl.int32, bitcast=True)).to(tl.int64)
    high = _flip(peak.to(tl.int32, bitcast=True)).to(tl.int64)
    while low < high:
        middle = (low + high + 1) >> 1
        tried = _flip(middle.to(tl.int32)).to(tl.float32, bitcast=True)
        is_enough = _mass(values, count, tried, peak, inverse, BLOCK) >= needed
        low, high = tl.where(is_enough, middle, low), tl.where(is_enough, high, middle - 1)
    return _flip(low.to(tl.int32)).to(tl.float32, bitcast=True)


@triton.jit
def _compact(values, width, floor, heavy, ROOM: tl.constexpr, BLOCK: tl.constexpr):
    """Count the values that reach `floor`, and copy as many as fit to `heavy`."""
    count = tl.zeros([], tl.int32)
    tl.debug_barrier()  # no thread still reads what `heavy` held
    for start in range(0, width, BLOCK):
        at = start + tl.arange(0, BLOCK)
        x = tl.load(values + at, at < width, other=-float("inf"))
        is_heavy = x >= floor
        places = count + tl.cumsum(is_heavy.to(tl.int32), 0) - 1
        tl.store(heavy + places, x, is_heavy & (places < ROOM))
        count += tl.sum(is_heavy.to(tl.int32))
    tl.debug_barrier()
    return count


@triton.jit(do_not_specialize=["settings", "normalisers"])
def find_floors(
    logits,
    settings,
    normalisers,
    scratch,  # [rows, ROOM]
    stride,
    width,
    ROOM: tl.constexpr,  # at least BLOCK
    BLOCK: tl.constexpr,
):
    """Grid: rows. Applies top-k, top-p and min-p in that order, and stores floor and peak."""
    row, lanes = tl.program_id(0), tl.arange(0, BLOCK)
    values, heavy = logits + row * stride, scratch + row * ROOM
    temperature, top_k = tl.load(settings + row * 4), tl.load(settings + row * 4 + 1)
    top_p, min_p = tl.load(settings + row * 4 + 2), tl.load(settings + row * 4 + 3)
    peaks = tl.full([BLOCK], -float("inf"), tl.float32)
    for start in range(0, width, BLOCK):
        x = tl.load(values + start + lanes, start + lanes < width, other=-float("inf"))
        peaks = tl.where(x > peaks, x, peaks)
    peak, floor = tl.max(peaks), tl.full([], _LOWEST, tl.float32)

    has_top_k = (top_k > 0) & (top_k < width)
    if (temperature > 0) & (has_top_k | (top_p < 1)):
        # A first floor rules out most tokens, so that bisection reads only the few others.
        inverse, total = 1 / temperature, tl.zeros([], tl.float32)
        if has_top_k:  # k tokens reach the k-th highest of the lanes' peaks
            tl.store(heavy + lanes, peaks)
            tl.debug_barrier()
            floor = _highest_floor(heavy, BLOCK, top_k, floor, peak, 0.0, BLOCK)
        else:  # lighter tokens cannot add up to 1 - top_p
            total = _mass(values, width, floor, peak, inverse, BLOCK)
            light = peak + temperature * tl.log(tl.minimum((1 - top_p) * total / width, 1.0))
            floor = tl.where(light > floor, light, floor)
        count = _compact(values, width, floor, heavy, ROOM, BLOCK)
        searched = tl.where(count <= ROOM, heavy, values)
        count = tl.where(count <= ROOM, count, width)
        if has_top_k:
            floor = _highest_floor(searched, count, top_k, floor, peak, 0.0, BLOCK)
            total = _mass(searched, count, floor, peak, inverse, BLOCK)
        if top_p < 1:
            floor = _highest_floor(searched, count, top_p * total, floor, peak, inverse, BLOCK)
    if (temperature > 0) & (min_p > 0):
        floor = tl.maximum(floor, peak + temperature * tl.log(min_p))
    tl.store(normalisers + row * 3, floor)
    tl.store(normalisers + row * 3 + 1, peak)


@triton.jit(do_not_specialize=["settings", "keys", "normalisers"])
def rank_chunks(
    logits,
    settings,
    keys,
    normalisers,
    entries,  # [rows, chunks, COUNT]: a score and a token in one integer, which breaks ties
    totals,  # [rows, chunks]
    stride,
    width,
    COUNT: tl.constexpr,
    CHUNK: tl.constexpr,
):
    """Grid: rows, chunks."""
    row, tokens = tl.program_id(0), tl.program_id(1) * CHUNK + tl.arange(0, CHUNK)
    chunk = row * tl.num_programs(1) + tl.program_id(1)
    scores = tl.load(logits + row * stride + tokens, tokens < width, other=-float("inf"))
    temperature, peak = tl.load(settings + row * 4), tl.load(normalisers + row * 3 + 1)
    is_kept = scores >= tl.load(normalisers + row * 3)
    if temperature > 0:
        tl.store(
            totals + chunk, tl.sum(tl.where(is_kept, tl.exp((scores - peak) / temperature), 0))
        )
        scores += temperature * gumbel(tl.load(keys + row), tokens)
    order = _flip((scores + 0.0).to(tl.int32, bitcast=True)).to(tl.int64)  # -0 counts as 0
    candidates = tl.where(is_kept, (order << 32) + (0x7FFFFFFF - tokens), _NOTHING)
    for place in range(COUNT):
        best = tl.max(candidates)
        tl.store(entries + chunk * COUNT + place, best)
        candidates = tl.where(candidates == best, _NOTHING, candidates)


@triton.jit(do_not_specialize=["settings", "tokens", "scores", "probabilities", "normalisers"])
def merge_chunks(
    logits,
    settings,
    entries,
    totals,
    tokens,
    scores,
    probabilities,
    normalisers,
    stride,
    chunks,
    COUNT: tl.constexpr,
    PADDED: tl.constexpr,
):
    """Grid: rows. PADDED is at least chunks * COUNT."""
    row, lanes = tl.program_id(0), tl.arange(0, PADDED)
    temperature, peak = tl.load(settings + row * 4), tl.load(normalisers + row * 3 + 1)
    is_greedy = temperature == 0
    total = tl.sum(
        tl.load(totals + row * chunks + lanes, lanes < tl.where(is_greedy, 0, chunks), other=0)
    )
    total, temperature = tl.where(is_greedy, 1.0, total), tl.where(is_greedy, 1.0, temperature)
    tl.store(normalisers + row * 3 + 2, total)

    held = entries + row * chunks * COUNT + lanes
    candidates = tl.load(held, lanes < chunks * COUNT, other=_NOTHING)
    for place in range(COUNT):
        best = tl.max(candidates)
        candidates = tl.where(candidates == best, _NOTHING, candidates)
        exists = best != _NOTHING
        token = tl.where(exists, 0x7FFFFFFF - (best & 0x7FFFFFFF), 0)
        score = _flip((best >> 32).to(tl.int32)).to(tl.float32, bitcast=True)
        share = tl.exp((tl.load(logits + row * stride + token) - peak) / temperature) / total
        share = tl.where(is_greedy, tl.where(place == 0, 1.0, 0.0), share)
        tl.store(tokens + row * COUNT + place, token)
        tl.store(scores + row * COUNT + place, tl.where(exists, score, -float("inf")))
        tl.store(probabilities + row * COUNT + place, tl.where(exists, share, 0.0))
