"""Each device's masks and ranking, against transformers' filters and the defined noise."""

import math

import numpy as np
import torch
import transformers

from specserve.engine.kernels.ops import Filters, Ranking
from specserve.protocol import noise


def rank(ops, logits, settings, keys, count):
    rows, device = len(keys), ops.device
    filters = Filters(
        torch.tensor(settings, dtype=torch.float32, device=device),
        torch.tensor(keys, device=device),
    )
    floats = (torch.empty(rows, width, device=device) for width in (count, count, 3))
    ranking = Ranking(torch.empty(rows, count, dtype=torch.int64, device=device), *floats)
    ops.rank(logits.to(device), filters, ranking)
    return Ranking(*(tensor.cpu() for tensor in ranking))


def test_rank_matches_transformers_filters_and_the_defined_noise(each_ops):
    torch.manual_seed(0)
    settings = [
        (1, 0, 1, 0),
        (0.5, 7, 1, 0),
        (0.8, 0, 0.9, 0),
        (2, 0, 1, 0.2),
        (1.5, 40, 0.6, 0.05),
    ]
    settings += [(0.1, 3, 0.5, 1), (30, 10**6, 0.99, 0), (1, 0, 1e-9, 0)]
    width, count = 4321, 6
    logits = torch.randn(len(settings), width + 5)[:, :width].mul_(3)
    logits[:, ::7] = -torch.inf
    keys = [noise.key(seed, 5, noise.Stream.SHARED) for seed in range(len(settings))]
    ranking = rank(each_ops, logits, settings, keys, count)

    for row, (temperature, top_k, top_p, min_p) in enumerate(settings):
        filtered = logits[row, None].double() / temperature
        filtered = transformers.TopKLogitsWarper(top_k or width)(None, filtered)
        filtered = transformers.TopPLogitsWarper(top_p)(None, filtered)
        p = transformers.MinPLogitsWarper(min_p)(None, filtered)[0].softmax(0)
        gumbel = [-math.log(-math.log1p(-noise.uniform(keys[row], t))) for t in range(width)]
        scores = (logits[row] + temperature * torch.tensor(gumbel)).masked_fill(p == 0, -torch.inf)
        best, tokens = scores.topk(count)
        exists = best.isfinite()
        assert ranking.tokens[row].tolist() == (tokens * exists).tolist()
        torch.testing.assert_close(ranking.scores[row], best, rtol=1e-5, atol=1e-5)
        torch.testing.assert_close(ranking.probabilities[row], p[tokens].float(), rtol=1e-4, atol=0)
        floor, peak, total = ranking.normalisers[row]
        rebuilt = ((logits[row] - peak) / temperature).exp() / total * (logits[row] >= floor)
        torch.testing.assert_close(rebuilt, p.float(), rtol=1e-4, atol=1e-12)


def test_truncation_of_wide_rows_keeps_ties_together(each_ops):
    """Wider than a GPU reads at once. The flat rows have more heavy tokens than it sets aside."""
    torch.manual_seed(0)
    logits = (torch.randn(4, 20000) * torch.tensor([[5], [5], [0.1], [0.1]]) * 64).round() / 64
    settings = [(1, 0, 0.9, 0), (1, 300, 0.99, 0), (1, 0, 0.9, 0), (1, 19000, 1, 0)]
    floors = rank(each_ops, logits, settings, [0] * 4, 1).normalisers[:, 0]
    for row, floor, (_, top_k, top_p, _) in zip(logits, floors, settings, strict=True):
        ordered = row.sort(descending=True).values
        ordered = ordered[ordered >= ordered[top_k - 1]]
        mass = ordered.double().exp().cumsum(0)
        assert floor == ordered[(mass < top_p * mass[-1]).sum()]


def test_mask(each_ops):
    torch.manual_seed(0)
    width, rows = 2100, torch.tensor([3, 0])
    logits, allowed = torch.randn(4, width + 3), torch.rand(2, 66 * 32) < 0.5
    bits = torch.from_numpy(np.packbits(allowed.numpy(), 1, bitorder="little").view(np.int32))
    masked = logits.to(each_ops.device, copy=True)
    each_ops.mask(masked[:, :width], rows.to(each_ops.device), bits.to(each_ops.device))
    logits[rows, :width] = logits[rows, :width].masked_fill(~allowed[:, :width], -torch.inf)
    assert torch.equal(masked.cpu(), logits)


def test_greedy_ties_go_to_the_lower_id(each_ops):
    logits = torch.full((2, 5000), -3.0)
    logits[0, [4500, 70, 2100]] = 1.0
    logits[1] = torch.nan
    ranking = rank(each_ops, logits, [(0, 0, 1, 0)] * 2, [0, 0], 4)
    assert ranking.tokens.tolist() == [[70, 2100, 4500, 0], [0] * 4]
    assert ranking.probabilities.tolist() == [[1, 0, 0, 0], [0] * 4]
    assert ranking.scores[1].tolist() == [-math.inf] * 4


def test_the_noise_is_fixed_for_good():
    """Users keep seeds. The first value is SplitMix64's published output for seed 0."""
    assert noise.uniform(0, 1) == ((0xE220A8397B1DCDAF >> 24) + 0.5) / 2**40
    assert noise.key(7, 100, noise.Stream.SHARED) == 100993398091347722
