"""A mixture of experts on each device's ops, against plain torch."""

import numpy as np
import pytest
import torch

from specserve.engine.kernels.specs import Groups
from specserve.engine.kernels.step import ADDRESS, Step
from specserve.engine.layers.linear import Linear, pack_experts, project_experts
from specserve.engine.weights.quantised import MXFP4, SCHEMES
from specserve.engine.weights.selecting import select_columns, select_rows
from tests.specserve.engine.test_quantised_kernels import whole_steps
from tests.support.quantised import dequantise, random_matrix

EXPERTS = 7


def grouped(ops, chosen, padding=0):
    rows = torch.zeros((len(chosen), 5), dtype=torch.int64)
    rows[len(rows) - padding :, ADDRESS] = -1
    sizes = (chosen.shape, (chosen.numel(),), (EXPERTS + 1,))
    groups = Groups(*(torch.full(size, -7, device=ops.device) for size in sizes))
    ops.group(chosen.to(ops.device), Step(*[rows.to(ops.device)] * 4), groups)
    return groups


@pytest.mark.parametrize("normalises", [False, True])
def test_each_row_chooses_its_best(each_ops, normalises):
    torch.manual_seed(0)
    scores, scales = torch.randn(5, 37) * 4, torch.rand(37)
    scores[4] = torch.nan
    chosen, weights = torch.zeros(5, 3, dtype=torch.int64), torch.zeros(5, 3)
    scores, scales, chosen, weights = (
        x.to(each_ops.device) for x in (scores, scales, chosen, weights)
    )
    each_ops.choose(scores, normalises, scales, chosen, weights)
    shares, best = scores[:4].softmax(1).topk(3)
    shares /= shares.sum(1, keepdim=True) if normalises else 1
    assert torch.equal(chosen[:4], best)
    torch.testing.assert_close(weights[:4], shares * scales[best])
    assert chosen.min() >= 0 and chosen.max() < 37, "an overflow must not reach past the weights"


def test_rows_of_padding_choose_no_expert(each_ops):
    torch.manual_seed(0)
    chosen = torch.rand(300, EXPERTS - 1).argsort(1)[:, :2].contiguous()
    chosen[280:] = EXPERTS - 1
    places, sources, starts = (part.cpu() for part in grouped(each_ops, chosen, padding=20))
    assert starts.diff().tolist() == torch.bincount(chosen[:280].flatten(), minlength=7).tolist()
    assert torch.equal(torch.bucketize(places[:280], starts, right=True) - 1, chosen[:280])
    assert torch.equal(sources[places[:280]], torch.arange(280)[:, None].expand(-1, 2))
    assert (places[280:] == -1).all() and 0 <= sources.min() <= sources.max() < 300


@pytest.mark.parametrize("scheme", [None, *SCHEMES[::3], MXFP4], ids=str)
@pytest.mark.parametrize(("rows", "outputs"), [(1, 64), (41, 45)])
def test_each_row_meets_its_own_experts(each_ops, scheme, rows, outputs):
    torch.manual_seed(0)
    ops, device, biases = each_ops, each_ops.device, torch.randn(EXPERTS, outputs)
    if scheme is None:
        dense = weights = torch.randn(EXPERTS, outputs, 256) / 16
    else:
        weights = [random_matrix(scheme, outputs, 256, 256, seed) for seed in range(EXPERTS)]
        dense = torch.stack([*map(dequantise, weights)])
    parts = [
        [Linear(weight, bias, None, None)] for weight, bias in zip(weights, biases, strict=True)
    ]
    chosen = torch.rand(rows, EXPERTS - 2).argsort(1)[:, :3] + 1  # the first and last have no rows
    x, shares, groups = whole_steps(rows, 256), torch.rand(rows, 3), grouped(ops, chosen)
    products, out = (
        torch.full((rows * 3, outputs), torch.nan).to(device),
        torch.ones(rows, outputs).to(device),
    )
    matrix = pack_experts(ops, device, parts)
    project_experts(ops, x.to(device)[groups.sources], matrix, groups.starts, products)
    ops.mix(products, groups.places, shares.to(device), out, add=True)
    each = torch.einsum("ri,rcoi->rco", x, dense[chosen]) + biases[chosen]
    torch.testing.assert_close(out.cpu(), 1 + (each * shares[..., None]).sum(1), rtol=0, atol=2e-4)


def test_each_expert_may_have_an_order_of_its_own(each_ops):
    torch.manual_seed(0)
    weights = [random_matrix(SCHEMES[8], 32, 128, 64, seed, seed != 2) for seed in range(EXPERTS)]
    matrix = pack_experts(
        each_ops, each_ops.device, [[Linear(w, None, None, None)] for w in weights]
    )
    x = torch.cat([whole_steps(1, 128, weight.order) for weight in weights])
    out = torch.empty(EXPERTS, 32, device=each_ops.device)
    project_experts(
        each_ops, x.to(out.device), matrix, torch.arange(EXPERTS + 1).to(out.device), out
    )
    expected = [dequantise(weight) @ row for weight, row in zip(weights, x, strict=True)]
    torch.testing.assert_close(out.cpu(), torch.stack(expected), rtol=0, atol=1e-4)


@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_a_share_of_a_quantised_matrix_is_not_rounded_again(scheme):
    weight, rows = random_matrix(scheme, 9, 768, 256), np.array([7, 1, 2])
    share = select_columns(select_rows(weight, rows), [slice(384, 768)])
    assert torch.equal(dequantise(share), dequantise(weight)[rows, 384:])
    tall, rows = random_matrix(scheme, 600, 768, 256), np.array([599, 0, 1, 400, 2])
    swapped = select_columns(select_rows(tall, rows), [slice(640, 768), slice(0, 640)])
    assert torch.equal(dequantise(swapped), dequantise(tall)[rows].roll(128, 1))
    with pytest.raises(ValueError, match="no multiple of 32"):
        select_columns(weight, [slice(0, 48)])
    with pytest.raises(ValueError, match="act-order"):
        select_columns(random_matrix(scheme, 9, 768, 256, is_shuffled=True), [slice(0, 256)])
