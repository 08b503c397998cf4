"""Ranks tokens under Gumbel noise: each chunk of a row finds its best, then a row merges them."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from specserve.protocol import noise

_GOLDEN = tl.constexpr(noise.GOLDEN)
_MIX_1, _MIX_2 = tl.constexpr(noise.MIX_1), tl.constexpr(noise.MIX_2)
_NOTHING = tl.constexpr(-(2**63))
_LOWEST = tl.constexpr(torch.finfo(torch.float32).min)


def truncation_floors(logits: Tensor, settings: Tensor) -> Tensor:
    """The lowest logit of each row that top-k and then top-p keep."""
    temperature, top_k, top_p, _ = settings.unsqueeze(-1).unbind(1)
    ordered, width = logits.sort(descending=True).values, logits.shape[1]
    kth = ordered.gather(1, torch.where(top_k > 0, top_k, width).clamp(max=width).long() - 1)
    weights = ((ordered - ordered[:, :1]) / temperature.clamp(min=1e-30)).exp()
    mass = (weights * (ordered >= kth)).cumsum(1, dtype=torch.float64)
    last = (mass < top_p * mass[:, -1:]).sum(1, keepdim=True)
    return torch.where(top_p < 1, ordered.gather(1, last), kth)[:, 0]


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
def _floor(floors, settings, peak, row):
    temperature, min_p = tl.load(settings + row * 4), tl.load(settings + row * 4 + 3)
    floor = tl.where(min_p > 0, peak + temperature * tl.log(tl.maximum(min_p, 1e-37)), _LOWEST)
    if floors is not None:
        floor = tl.maximum(floor, tl.load(floors + row))
    return tl.where(temperature > 0, floor, _LOWEST)


@triton.jit
def rank_chunks(
    logits,
    settings,
    keys,
    peaks,
    floors,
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
    temperature, peak = tl.load(settings + row * 4), tl.load(peaks + row)
    is_kept = scores >= _floor(floors, settings, peak, row)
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


@triton.jit
def merge_chunks(
    logits,
    settings,
    peaks,
    floors,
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
    temperature, peak = tl.load(settings + row * 4), tl.load(peaks + row)
    is_greedy = temperature == 0
    total = tl.sum(
        tl.load(totals + row * chunks + lanes, lanes < tl.where(is_greedy, 0, chunks), other=0)
    )
    total, temperature = tl.where(is_greedy, 1.0, total), tl.where(is_greedy, 1.0, temperature)
    tl.store(normalisers + row * 3, _floor(floors, settings, peak, row))
    tl.store(normalisers + row * 3 + 1, peak)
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
