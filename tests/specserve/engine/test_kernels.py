"""Each device's ops against plain torch."""

import math
import os
import platform
import random
import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers

from specserve.engine.cache.pages import PagePool
from specserve.engine.cache.sequence import CachedSequence
from specserve.engine.devices import open_device
from specserve.engine.kernels.cpu import machine, matmul
from specserve.engine.kernels.ops import Attention, Filters, Ranking
from specserve.engine.step_buffer import Span, StepBuffer
from specserve.protocol import noise
from specserve.protocol.tree import ROOT

TOLERANCES = {torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 8e-2}


@pytest.fixture(params=TOLERANCES, ids=str)
def dtype(request, each_ops):
    is_interpreted = type(each_ops).__name__ == "CudaOps" and each_ops.device.type == "cpu"
    if is_interpreted and request.param == torch.bfloat16:
        pytest.skip("Triton's interpreter has no bfloat16 arithmetic")
    torch.manual_seed(0)
    return request.param


def activations(ops, dtype, *shape):
    return torch.randn(shape).to(ops.device, ops.activation_dtype(dtype))


def assert_close(actual, expected, dtype):
    tolerance = TOLERANCES[dtype]
    torch.testing.assert_close(actual.float().cpu(), expected.cpu(), rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("shape", [(1, 1, 1), (7, 31, 65), (29, 531, 77), (150, 300, 33)])
def test_linear(each_ops, dtype, shape):
    rows, inputs, outputs = shape
    weight = (torch.randn(outputs, inputs) / inputs**0.5).to(each_ops.device, dtype)
    bias = torch.randn(outputs).to(weight)
    x, out = (activations(each_ops, dtype, rows, width) for width in (inputs, outputs))
    matrix, expected = each_ops.matrix(weight, bias, False), x.float() @ weight.float().T + bias
    before, wide = out.float().clone(), torch.full_like(expected, torch.nan)
    each_ops.linear(x, matrix, out, add=True)
    each_ops.linear(x, matrix, wide)
    assert_close(out, before + expected, dtype)
    assert_close(wide, expected, dtype)
    each_ops.linear(x, matrix, wide, add=True)
    assert_close(wide, 2 * expected, dtype)


def _with_bits(weight, share, bits):
    return torch.where(torch.rand(weight.shape) < share, bits.short().view(weight.dtype), weight)


@pytest.mark.skipif(not machine.HAS_BYTE_LOOKUP, reason="this processor keeps all 16 bits")
@pytest.mark.parametrize(
    ("alter", "most_bytes"),
    [
        (lambda w: w, 0.77),
        (lambda w: w * 1e-36, 0.77),
        (lambda w: w * 1e30, 0.77),
        (lambda w: w * torch.logspace(-1, 1, w.shape[1]).to(w), 0.85),
        (lambda w: _with_bits(w, 1e-3, torch.randint(-0x8000, -0x4400, w.shape)), 0.85),
        (lambda w: _with_bits(w, 1e-5, torch.randint(0x4000, 0x7000, w.shape)), 1),
        (
            lambda w: w.index_put(
                (torch.arange(32)[:, None], torch.arange(512)), -0.0 * w.new_ones(1)
            ),
            0.85,
        ),
        (lambda w: w * (torch.rand(w.shape) < 0.5), 1),
    ],
    ids=["normal", "tiny", "huge", "scaled", "specks", "outliers", "minus zeros", "pruned"],
)
def test_compact_weights_give_the_same_sums_to_the_bit(monkeypatch, alter, most_bytes):
    torch.manual_seed(0)
    ops, weight = open_device("cpu", 2), alter(torch.randn(320, 1100).bfloat16())
    matrix = ops.matrix(weight, None, False)
    monkeypatch.setattr(matmul, "HAS_BYTE_LOOKUP", False)
    whole = ops.matrix(weight, None, False)
    assert matrix.panels.nbytes <= most_bytes * whole.panels.nbytes
    # The identity reads out every weight by itself, however small.
    for x in (torch.randn(1, 1100), torch.randn(17, 1100), *torch.eye(1100).split(275)):
        actual, expected = torch.empty(2, len(x), 320)
        ops.linear(x, matrix, actual)
        ops.linear(x, whole, expected)
        assert torch.equal(actual, expected)


def test_the_largest_quantised_sums_do_not_overflow(ops):
    out = torch.empty(1, 3, device=ops.device)
    ones = torch.ones(3, 4096, device=ops.device)
    ops.linear(ones[:1], ops.matrix(ones, None, quantise=True), out)
    assert out[0].tolist() == pytest.approx([4096] * 3)


def test_norm_gate_and_gather(each_ops, dtype):
    x, out = (activations(each_ops, dtype, 5, 1100) for _ in range(2))
    weight = torch.randn(1100, device=each_ops.device)
    each_ops.rms_norm(x, weight, 0.1, out)
    assert_close(out, torch.nn.functional.rms_norm(x.float(), [1100], weight, 0.1), dtype)

    x[0, :2] = torch.tensor([-200, 200])
    each_ops.swiglu(torch.cat([x, x.flip(0)], dim=1), out)
    assert_close(out, torch.nn.functional.silu(x.float()) * x.flip(0), dtype)

    indices = torch.tensor([[4, 0], [0, 0], [4, 0], [2, 0], [1, 0]], device=each_ops.device)[:, 0]
    each_ops.gather(x.to(dtype), indices, out)
    assert torch.equal(out, x.to(dtype)[indices].to(out))


def attend_last(qkv, spec):
    """Plain attention for the last of a chain of rows."""
    length, half = len(qkv), spec.head_dim // 2
    q, k, v = (
        qkv.float().view(length, -1, spec.head_dim).split([spec.heads, *[spec.kv_heads] * 2], 1)
    )
    if spec.head_norms is not None:
        norms = zip((q, k), spec.head_norms, strict=True)
        q, k = (torch.nn.functional.rms_norm(x, [spec.head_dim], w, spec.eps) for x, w in norms)
    if spec.rotary is not None:
        turn = torch.complex(*spec.rotary[:length, None].split(half, -1))
        turned = (torch.complex(*x.split(half, -1)) * turn for x in (q, k))
        q, k = (torch.cat([x.real, x.imag], -1) for x in turned)
    k, v = (x.repeat_interleave(spec.heads // spec.kv_heads, 1) for x in (k, v))
    scores = torch.einsum("hd,shd->hs", q[-1], k) * spec.scale
    if spec.soft_cap:
        scores = spec.soft_cap * torch.tanh(scores / spec.soft_cap)
    distance = torch.arange(length - 1, -1, -1, device=qkv.device)
    if spec.slopes is not None:
        scores -= spec.slopes[:, None] * distance
    scores[:, distance >= (spec.window or length)] = -torch.inf
    return torch.einsum("hs,shd->hd", scores.softmax(-1), v).flatten()


@pytest.mark.parametrize("features", ["plain", "rotary norms", "window cap", "slopes window"])
def test_attention_over_prompts_and_trees(each_ops, dtype, features):
    ops, device, rng = each_ops, each_ops.device, random.Random(0)
    heads, kv_heads, dim = (5, 1, 24) if "rotary" in features else (2, 2, 16)
    angles = torch.rand(400, dim // 2, device=device) * 6
    spec = Attention(
        *(0, device, heads, kv_heads, dim, 0.3),
        window=(70 if "cap" in features else 3) if "window" in features else 0,
        soft_cap=2.0 if "cap" in features else 0.0,
        slopes=torch.rand(heads, device=device) if "slopes" in features else None,
        rotary=torch.cat([angles.cos(), angles.sin()], 1) if "rotary" in features else None,
        head_norms=torch.randn(2, dim, device=device) if "norms" in features else None,
        eps=0.01,
    )
    cache, pool = ops.cache([spec], 40, dtype), PagePool(40, ops.page_size)
    steps = StepBuffer(ops, [device], 40)
    sequences = [CachedSequence(pool, cache.move, b"") for _ in range(2)]
    inputs = {}
    for sequence, length, nodes in zip(sequences, (270, 1), (9, 63), strict=True):
        sequence.extend([0] * length)
        for node in range(nodes):
            sequence.tree.add(node, rng.randrange(max(ROOT, node - 5), node))
        sequence.reserve(nodes)
        inputs[sequence] = activations(ops, dtype, length + nodes, (heads + 2 * kv_heads) * dim)

    long, short = sequences
    for spans in (
        [(long, 200)],
        [(short, 30), (long, 68)],
        [(long, 11), (short, 2)],
        [(short, 32)],
    ):
        shape = steps.write([Span(sequence, count, 0) for sequence, count in spans])
        slots = [(s, s.computed + row) for s, count in spans for row in range(count)]
        qkv = activations(ops, dtype, shape.rows, (heads + 2 * kv_heads) * dim)
        qkv[: len(slots)] = torch.stack([inputs[sequence][slot] for sequence, slot in slots])
        out = torch.full((shape.rows, heads * dim), torch.nan).to(qkv)
        ops.attention(qkv, spec, cache, steps.views(shape)[device], out)
        assert out.isfinite().all()
        for row, (sequence, slot) in enumerate(slots):
            length = len(sequence.tokens)
            path = [length + node for node in sequence.tree.path(max(ROOT, slot - length))]
            seen = [*range(min(slot + 1, length)), *path]
            assert_close(out[row], attend_last(inputs[sequence][seen], spec), dtype)
            sequence.computed += 1


def rank(ops, logits, settings, keys, count):
    rows, device = len(keys), ops.device
    filters = Filters(
        torch.tensor(settings, dtype=torch.float32, device=device),
        torch.tensor(keys, device=device),
        True,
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


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86 processor")
@pytest.mark.parametrize(
    ("name", "features"), [("haswell", "+avx,+avx2,+fma,+f16c"), ("nehalem", "+sse4.2,+avx,+f16c")]
)
def test_the_kernels_of_other_processors(name, features):
    """Without AVX2, the source takes the path that it takes on ARM."""
    environment = os.environ | {"NUMBA_CPU_NAME": name, "NUMBA_CPU_FEATURES": features}
    chosen = "cpu or overflow or narrow or (any_history and odd)"
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        __file__,
        "tests/specserve/engine/test_models.py",
        "-k",
        chosen,
    ]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-3000:]
