"""What the CUDA ops promise beyond their sums: graphs, sizes, and a clear refusal of a bad GPU."""

import itertools
import os
import subprocess
import sys
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers

from specserve.engine import devices
from specserve.engine.kernels.cuda import sizes
from specserve.engine.kernels.specs import Attention
from specserve.engine.kernels.step import Shape
from specserve.errors import SetupError
from tests.support import tiny
from tests.support.engine import open_runner, prefill

GB = 2**30
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize("most", [64, 512, 1024, 2048])
def test_warming_up_can_capture_every_shape(most):
    padded = set()
    for rows in range(1, most + 1):
        for blocks, outputs in itertools.product((1, rows), {0, 1, rows // 3, rows}):
            shape = sizes.pad(Shape(rows, blocks, outputs))
            assert rows <= shape.rows >= shape.outputs >= outputs
            assert blocks <= shape.blocks <= most
            assert rows * sizes.splits(rows) <= sizes.most_parts(most)
            padded.add(shape)
    assert padded == set(sizes.shapes(most))
    assert len(padded) <= 25
    ranked = {rows: sizes.pad_ranking(rows) for rows in range(1, most + 1)}
    assert all(rows <= size <= most for rows, size in ranked.items())
    assert set(ranked.values()) == set(sizes.ranking_rows(most))


@pytest.mark.parametrize(
    ("card", "target", "draft"), [(79, 15, 2.3), (79, 52, 3), (44, 15, 2.3), (23.6, 14, 1)]
)
def test_caches_on_one_card_do_not_depend_on_who_asks_first(card, target, draft):
    weights, outcomes = {False: target, True: draft}, []
    for order, loads_together in itertools.product([(False, True), (True, False)], (0, 1)):
        free, budgets = card - 1 - loads_together * (target + draft), {}  # 1 GB for CUDA itself
        for is_draft in order:
            free -= (1 - loads_together) * weights[is_draft]
            gigabytes = (card, free, weights[is_draft])
            budgets[is_draft] = sizes.cache_budget(*(int(n * GB) for n in gigabytes), is_draft)
            free -= budgets[is_draft] / GB
        assert free > 0 and min(budgets.values()) > GB
        outcomes.append(budgets)
    assert all(budgets == outcomes[0] for budgets in outcomes)


def test_a_cache_takes_no_more_than_is_free():
    assert 0 < sizes.cache_budget(80 * GB, 5 * GB, 15 * GB, False) < 5 * GB
    assert sizes.cache_budget(80 * GB, GB // 10, 15 * GB, False) == 0


@pytest.mark.triton
def test_a_move_may_overwrite_the_sources_of_earlier_pairs(triton_ops):
    layers = [Attention(layer, triton_ops.device, 3, 3, 50, 1.0) for layer in range(2)]
    cache = triton_ops.cache(layers, 2, torch.float16)
    expected = [stored.normal_().clone() for stored in cache.layers.values()]
    pairs = np.array([range(11, 81), range(10, 80)])
    cache.move(pairs)
    for stored, before in zip(cache.layers.values(), expected, strict=True):
        before[:, 10:80] = before[:, 11:81].clone()
        assert torch.equal(stored, before)


@pytest.mark.triton
def test_a_download_holds_what_was_there_when_it_was_queued(triton_ops):
    ops, values = triton_ops, torch.zeros(3, device=triton_ops.device)
    start = ops.mark()
    ops.upload(np.array([1, 2, 3], np.float32), values)
    end, wait = ops.mark(), ops.download([values])
    values.zero_()
    if values.is_cuda:
        torch.cuda._sleep(10**9)  # cycles
    assert wait()[0].tolist() == [1, 2, 3]
    assert 0 < ops.elapsed_ms(start, end) < 10_000
    assert not (values.is_cuda and torch.cuda.current_stream().query()), "it waited for later work"


@needs_gpu
@pytest.mark.triton
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_the_graphs_of_every_family_match_transformers(model, triton_ops, family):
    tokens = list(range(3, 43))  # so that one graph is replayed on other rows
    logits = torch.stack(prefill(open_runner(model(family), triton_ops), tokens, chunk=16))
    expected = tiny.reference_logits(model(family), tokens)
    torch.testing.assert_close(logits, expected, rtol=0, atol=3e-4)


@pytest.mark.long
def test_every_kernel_compiles_once_and_fits_shared_memory():
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    command = [sys.executable, "-m", "tests.support.compile_triton"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    compiled = [line.split() for line in result.stdout.splitlines()]
    variants = Counter((sm, name) for sm, name, _ in compiled)
    in_graphs = ["rms_norm", "gated", "rotate_and_store", "attend", "combine"]
    in_graphs += ["choose", "group", "multiply", "mix", "recur"]
    in_graphs += ["find_floors", "rank_chunks", "merge_chunks"]
    outside, architectures = ["mask", "move_slots"], ["80", "89", "90"]
    quantised = {("89", "look_up")}
    assert set(variants) == {*itertools.product(architectures, in_graphs + outside), *quantised}
    assert all(variants[key] == 1 for key in itertools.product(architectures, outside))
    assert max(int(shared) for *_, shared in compiled) <= 99 * 1024  # what sm_86 and sm_89 have


def test_loading_never_asks_the_hub_for_kernels(ops, tmp_path, monkeypatch):
    folder = tiny.save_model(tmp_path, "gemma2")
    tiny.edit_json(f"{folder}/config.json", attn_implementation="someone/attention")
    kernels, attentions = [], []

    def choose(self, name, *_, **__):
        attentions.append(name)
        return "eager"

    base = transformers.PreTrainedModel
    monkeypatch.setattr(base, "set_use_kernels", lambda _, use, *__, **___: kernels.append(use))
    monkeypatch.setattr(base, "_check_and_adjust_attn_implementation", choose)
    open_runner(folder, ops)
    assert set(kernels) == {False}
    assert set(attentions) == {"eager"}


@pytest.fixture
def machine(monkeypatch):
    """machine(...) makes torch see an NVIDIA card, or fail to."""

    def pretend(cuda="13.0", card=None, failure=None):
        def fail(*_):
            raise RuntimeError(failure)

        monkeypatch.setattr(devices, "_has_nvidia_device", lambda: True)
        monkeypatch.setattr(devices, "_open_gpus", fail)
        monkeypatch.setattr(torch.version, "cuda", cuda)
        monkeypatch.setattr(torch.cuda, "init", fail)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: bool(card))
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: card)

    return pretend


T4 = SimpleNamespace(name="Tesla T4", major=7, minor=5, total_memory=15 * GB)
L4 = SimpleNamespace(name="L4", major=8, minor=9, total_memory=22 * GB)


@pytest.mark.parametrize("name", ["auto", "cuda"])
@pytest.mark.parametrize(
    ("state", "message"),
    [
        ({"card": T4}, r"Tesla T4, of compute capability 7\.5; 8\.0"),
        ({"failure": "The driver\nis too old."}, r"driver is too old\. .* driver for CUDA 13\.0"),
        ({"card": L4, "failure": "no C compiler"}, "does not run on the L4: no C compiler"),
    ],
)
def test_a_gpu_that_cannot_be_used_is_explained(machine, name, state, message):
    machine(**state)
    with pytest.raises(SetupError, match=f"{message}.*--device cpu"):
        devices.open_device(name)


def test_a_torch_without_cuda_says_so_beside_a_gpu(machine, monkeypatch):
    machine(cuda=None)
    warnings = []
    monkeypatch.setattr(devices.log, "warning", lambda text, *parts: warnings.append(text % parts))
    assert devices.open_device("cpu", 1).device.type == "cpu"
    assert not warnings
    assert devices.open_device("auto", 1).device.type == "cpu"
    assert "has an NVIDIA GPU" in warnings[0]
    with pytest.raises(SetupError, match="has no CUDA"):
        devices.open_device("cuda")
