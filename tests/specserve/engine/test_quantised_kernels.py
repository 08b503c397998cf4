"""Each device's products with quantised weights, against the weights that they stand for."""

import subprocess
import sys

import numpy as np
import pytest
import torch

from specserve.engine.devices import open_device
from specserve.engine.weights.quantised import SCHEMES, Quantised, Rows, Scales, stack
from specserve.engine.weights.rounding import quantise
from tests.support.quantised import dequantise, random_matrix

each_scheme = pytest.mark.parametrize(
    "scheme", SCHEMES, ids=lambda s: f"{s.bits}-{s.scales.name}-{s.has_offsets}"
)


def whole_steps(rows, inputs, order=None):
    """Activations that rounding each group to int8 leaves as they are."""
    groups = torch.randint(-63, 64, (rows, inputs // 32, 32)).float()
    groups[..., 4:8] = torch.tensor([0, 127, -127, 90])
    x = (groups * 2.0 ** torch.randint(-9, -5, (rows, inputs // 32, 1))).flatten(1)
    return x if order is None else x[:, order.argsort()].contiguous()


@each_scheme
@pytest.mark.parametrize("shape", [(1, 32, 1, 32), (7, 768, 45, 256), (37, 320, 70, 64)])
def test_product(each_ops, scheme, shape):
    torch.manual_seed(0)
    (rows, inputs, outputs, span), device = shape, each_ops.device
    weight = random_matrix(scheme, outputs, inputs, span, is_shuffled=rows == 7)
    bias, x = torch.randn(outputs), whole_steps(rows, inputs, weight.order)
    matrix = each_ops.matrix(weight, bias.to(device), device)
    out = torch.full((rows, outputs + 5), torch.nan, device=device)
    for add in (False, True):
        each_ops.linear(x.to(device), matrix, out[:, 2:-3], add)
        expected = (x @ dequantise(weight).T + bias) * (1 + add)
        torch.testing.assert_close(out[:, 2:-3].cpu(), expected, rtol=0, atol=1e-4)
    assert out[:, [0, 1, -3, -2, -1]].isnan().all()


@each_scheme
def test_on_a_cpu_a_row_has_the_same_sums_among_any_others(scheme):
    torch.manual_seed(0)
    ops, x = open_device("cpu", 2), torch.randn(23, 512)
    weight = random_matrix(scheme, 40, 512, 256)
    matrix, (together, alone) = ops.matrix(weight, None), torch.empty(2, 23, 40)
    x[3, 9], x[4, 40], x[5] = torch.nan, torch.inf, 0
    ops.linear(x, matrix, together)
    for row in range(23):
        ops.linear(x[row : row + 1], matrix, alone[row : row + 1])
    assert torch.equal(together[5:], alone[5:])
    assert not together[3:5].isfinite().any()
    torch.testing.assert_close(together[5:], x[5:] @ dequantise(weight).T, rtol=0, atol=0.04)


@pytest.mark.parametrize("scheme", [s for s in SCHEMES if s.scales is not Scales.NESTED])
def test_on_a_cpu_an_outlier_does_not_drown_its_group(scheme):
    torch.manual_seed(0)
    ops, x, out = open_device("cpu", 2), torch.randn(3, 512), torch.empty(3, 40)
    weight = random_matrix(scheme, 40, 512, 256)
    x[0, 7], x[2, 500] = 1000, -500
    ops.linear(x, ops.matrix(weight, None), out)
    torch.testing.assert_close(out, x @ dequantise(weight).T, rtol=0, atol=0.04)


@pytest.mark.parametrize("scheme", [s for s in SCHEMES if s.scales is Scales.HALF])
@pytest.mark.parametrize("sign", [1, -1])
def test_the_largest_sums_do_not_overflow(ops, scheme, sign):
    codes = np.full((3, 64), 2**scheme.bits - 1, np.uint8)
    rows = Rows(codes, np.ones((3, 2, scheme.coarse_planes), np.float16))
    weight, out = Quantised(scheme, (3, 64), 32, lambda *_: rows), torch.empty(1, 3).to(ops.device)
    matrix = ops.matrix(weight, None, ops.device)
    for pair in ([1, 1], [127, 0], [64, 63]):
        x = sign * torch.tensor([pair * 32]).to(out)
        ops.linear(x, matrix, out)
        torch.testing.assert_close(out.cpu(), x.cpu() @ dequantise(weight).T, rtol=0.01, atol=0)


@pytest.mark.parametrize("scheme", [s for s in SCHEMES if s.scales in (Scales.HALF, Scales.NESTED)])
def test_a_row_of_a_table(each_ops, scheme):
    weight, device = (
        random_matrix(scheme, 70, 768, 256 if scheme.fine_planes else 32),
        each_ops.device,
    )
    indices, out = torch.tensor([[69, 0], [0, 0], [33, 0]])[:, 0], torch.empty(3, 768).to(device)
    each_ops.gather(each_ops.matrix(weight, None, device), indices.to(device), out)
    torch.testing.assert_close(out.cpu(), dequantise(weight)[indices], rtol=0, atol=1e-7)


@pytest.mark.parametrize("scheme", [SCHEMES[0], SCHEMES[5]])
def test_stacked_matrices_keep_their_rows(scheme):
    parts = [random_matrix(scheme, rows, 256, 256, seed=rows) for rows in (5, 40, 19)]
    assert torch.equal(dequantise(stack(parts)), torch.cat([*map(dequantise, parts)]))
    assert np.array_equal(stack(parts).read(7, 9).codes, parts[1].read(2, 4).codes)


@pytest.mark.parametrize("bits", [4, 5, 8])
def test_rounding_moves_no_weight_by_over_half_a_step(bits):
    torch.manual_seed(0)
    weight = torch.randn(9, 96) * torch.logspace(-2, 1, 9)[:, None]
    weight[0, :32] = 0
    step = 2 * weight.view(9, 3, 32).abs().amax(2, keepdim=True) / (2**bits - 2)
    assert ((dequantise(quantise(weight, bits)) - weight).view(9, 3, 32).abs() <= 0.51 * step).all()


def test_the_products_compile_to_arms_dot_instructions():
    command = [sys.executable, "-m", "tests.support.compile_arm"]
    assert int(subprocess.run(command, capture_output=True, text=True, check=True).stdout) > 100
