"""Each device's ops against plain torch."""

import random

import pytest
import torch

from specserve.engine.devices import open_device
from specserve.engine.kernels.cpu import machine, matmul
from specserve.engine.kernels.specs import GELU, SIGMOID, SILU, Activation, Attention
from specserve.engine.kernels.step import Shape, Step

TOLERANCES = {torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 8e-2}


def is_interpreted(ops):
    return type(ops).__name__ == "CudaOps" and ops.device.type == "cpu"


@pytest.fixture(params=TOLERANCES, ids=str)
def dtype(request, each_ops):
    if is_interpreted(each_ops) and request.param == torch.bfloat16:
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
    matrix, expected = each_ops.matrix(weight, bias), x.float() @ weight.float().T + bias
    before, wide = out.float().clone(), torch.full_like(expected, torch.nan)
    each_ops.linear(x, matrix, out, add=True)
    each_ops.linear(x, matrix, wide)
    assert_close(out, before + expected, dtype)
    assert_close(wide, expected, dtype)
    each_ops.linear(x, matrix, wide, add=True)
    assert_close(wide, 2 * expected, dtype)


def _with_bits(weight, share, bits):
    return torch.where(torch.rand(weight.shape) < share, bits.short().view(weight.dtype), weight)


@pytest.mark.skipif(
    not (machine.HAS_BYTE_LOOKUP or machine.COMPACTS_FEW_ROWS),
    reason="this processor keeps all 16 bits",
)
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
    matrix = ops.matrix(weight, None, in_mixture=True)
    monkeypatch.setattr(matmul, "HAS_BYTE_LOOKUP", False)
    whole = ops.matrix(weight, None)
    assert matrix.panels.nbytes <= most_bytes * whole.panels.nbytes
    # The identity reads out every weight by itself, however small.
    for x in (torch.randn(1, 1100), torch.randn(17, 1100), *torch.eye(1100).split(275)):
        actual, expected = torch.empty(2, len(x), 320)
        ops.linear(x, matrix, actual)
        ops.linear(x, whole, expected)
        assert torch.equal(actual, expected)


def test_norm_gate_and_gather(each_ops, dtype):
    x, out = (activations(each_ops, dtype, 5, 1100) for _ in range(2))
    weight = torch.randn(1100, device=each_ops.device)
    each_ops.rms_norm(x, weight, 0.1, out)
    assert_close(out, torch.nn.functional.rms_norm(x.float(), [1100], weight, 0.1), dtype)

    x[0, :2] = torch.tensor([-200, 200])
    gate, up = torch.cat([x, x.flip(0) / 8], dim=1).chunk(2, dim=1)
    clamped = gate.float().clamp(max=0.2)
    for activation, expected in (
        (SILU, torch.nn.functional.silu(gate.float()) * up),
        (GELU, torch.nn.functional.gelu(gate.float(), approximate="tanh") * up),
        (SIGMOID, gate.float().sigmoid() * up),
        (
            Activation(1.7, limit=0.2, offset=1.0),
            clamped * (1.7 * clamped).sigmoid() * (up.clamp(-0.2, 0.2) + 1),
        ),
    ):
        each_ops.gated(gate, up, activation, out)
        assert_close(out, expected, dtype)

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
    if spec.sinks is not None:
        scores = torch.cat([scores, spec.sinks[:, None]], 1)
    return torch.einsum("hs,shd->hd", scores.softmax(-1)[:, :length], v).flatten()


class Sequence:
    """`length` tokens, then a random tree. `seen[slot]` is the chain of slots that ends there."""

    def __init__(self, length, nodes, pages, rng):
        self.length, self.pages = length, pages
        self.seen = [list(range(slot + 1)) for slot in range(length)]
        for slot in range(length, length + nodes):
            self.seen.append([*self.seen[rng.randrange(max(length - 1, slot - 5), slot)], slot])

    def describe(self, slot, page_size):
        address = self.pages[slot // page_size] * page_size + slot % page_size
        ancestors = sum(1 << (node - self.length) for node in self.seen[slot][self.length :])
        return 0, len(self.seen[slot]) - 1, address, min(slot + 1, self.length), ancestors


def step_of(ops, spans):
    """Each span is a sequence and a range of its slots."""
    rows, blocks, pages = [], [], []
    for sequence, slots in spans:
        for done in range(0, len(slots), ops.block_rows):
            block = slots[done : done + ops.block_rows]
            blocks.append((len(rows) + done, len(block), len(pages), block.stop))
        rows += [sequence.describe(slot, ops.page_size) for slot in slots]
        pages += sequence.pages
    shape = ops.pad(Shape(len(rows), len(blocks), 0))
    rows += [(0, 0, -1, 0, 0)] * (shape.rows - len(rows))
    blocks += [(0, 0, 0, 0)] * (shape.blocks - len(blocks))
    return Step(*(torch.tensor(part, device=ops.device) for part in (rows, blocks, [0], pages)))


@pytest.mark.parametrize("features", ["plain", "rotary norms", "window cap sinks", "slopes window"])
def test_attention_over_prompts_and_trees(each_ops, dtype, features):
    ops, device, rng = each_ops, each_ops.device, random.Random(0)
    if is_interpreted(ops) and (dtype == torch.float16) != (features == "rotary norms"):
        pytest.skip("interpreting is slow, so each feature gets one type")
    heads, kv_heads, dim = (5, 1, 24) if "rotary" in features else (2, 2, 16)
    angles = torch.rand(400, dim // 2, device=device) * 6
    spec = Attention(
        *(0, device, heads, kv_heads, dim, 0.3),
        window=(70 if "cap" in features else 3) if "window" in features else 0,
        soft_cap=2.0 if "cap" in features else 0.0,
        slopes=torch.rand(heads, device=device) if "slopes" in features else None,
        sinks=torch.randn(heads, device=device) if "sinks" in features else None,
        rotary=torch.cat([angles.cos(), angles.sin()], 1) if "rotary" in features else None,
        head_norms=torch.randn(2, dim, device=device) if "norms" in features else None,
        eps=0.01,
    )
    cache, pages = ops.cache([spec], 40, dtype), rng.sample(range(40), 40)
    long, short = Sequence(270, 9, pages[:30], rng), Sequence(1, 63, pages[30:], rng)
    width = (heads + 2 * kv_heads) * dim
    inputs = {each: activations(ops, dtype, len(each.seen), width) for each in (long, short)}
    for spans in (
        [(long, range(200))],
        [(short, range(30)), (long, range(200, 268))],
        [(long, range(268, 279)), (short, range(30, 32))],
        [(short, range(32, 64))],
    ):
        step = step_of(ops, spans)
        slots = [(sequence, slot) for sequence, run in spans for slot in run]
        qkv = activations(ops, dtype, len(step.rows), width)
        qkv[: len(slots)] = torch.stack([inputs[sequence][slot] for sequence, slot in slots])
        out = torch.full((len(qkv), heads * dim), torch.nan).to(qkv)
        ops.attention(qkv, spec, cache, step, out)
        assert out.isfinite().all()
        for row, (sequence, slot) in enumerate(slots):
            assert_close(out[row], attend_last(inputs[sequence][sequence.seen[slot]], spec), dtype)


@pytest.mark.parametrize("rows", [1, 5, 7])
@pytest.mark.parametrize(("heads", "kv_heads"), [(16, 16), (15, 15), (32, 16)])
def test_many_heads_attend_to_few_rows(ops, dtype, heads, kv_heads, rows):
    """On a CPU, a few heads then go through the pages together."""
    slopes, sinks = torch.rand(2, heads, device=ops.device)
    spec = Attention(0, ops.device, heads, kv_heads, 40, 0.2, slopes=slopes, sinks=sinks)
    cache, rng = ops.cache([spec], 8, dtype), random.Random(rows)
    sequence = Sequence(70, rows, rng.sample(range(8), 8), rng)
    inputs = activations(ops, dtype, 70 + rows, (heads + 2 * kv_heads) * 40)
    for slots in (range(70), range(70, 70 + rows)):
        step = step_of(ops, [(sequence, slots)])
        qkv = activations(ops, dtype, len(step.rows), inputs.shape[1])
        qkv[: len(slots)] = inputs[slots.start : slots.stop]
        ops.attention(qkv, spec, cache, step, out := qkv.new_empty(len(qkv), heads * 40))
    for row, slot in enumerate(slots):
        assert_close(out[row], attend_last(inputs[sequence.seen[slot]], spec), dtype)


@pytest.mark.triton
def test_wide_heads_take_a_page_in_parts(triton_ops):
    ops, rng = triton_ops, random.Random(0)
    spec = Attention(0, ops.device, 1, 1, 256, 0.06, window=40)
    cache, sequence = ops.cache([spec], 3, torch.float32), Sequence(130, 6, [2, 0, 1], rng)
    step = step_of(ops, [(sequence, range(136))])
    qkv = activations(ops, torch.float32, len(step.rows), 3 * 256)
    out = torch.empty_like(qkv[:, :256]).contiguous()
    ops.attention(qkv.clone(), spec, cache, step, out)
    for slot, seen in enumerate(sequence.seen):
        assert_close(out[slot], attend_last(qkv[seen], spec), torch.float32)
