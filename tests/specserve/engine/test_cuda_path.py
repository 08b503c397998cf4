"""The engine on the CUDA ops: on a GPU if there is one, and otherwise in Triton's interpreter."""

import itertools
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
import transformers

from draft_service.proposer import Proposer
from specserve import v1
from specserve.engine import service
from specserve.engine.devices import open_device
from specserve.engine.kernels.cuda import graphs
from specserve.engine.kernels.cuda.ops import CudaOps
from specserve.engine.kernels.step import Shape
from specserve.engine.loader import placement
from specserve.engine.models import llama
from specserve.errors import Overloaded, SetupError
from tests.support import tiny
from tests.support.engine import open_runner, prefill

pytestmark = pytest.mark.triton
TOKENS = list(range(3, 83))
SMALL = {"num_attention_heads": 2, "num_key_value_heads": 1}  # the interpreter is slow


@pytest.mark.parametrize("family", ["llama-odd", "qwen3", "gemma2", "bloom"])
def test_logits_match_transformers(model, triton_ops, family):
    logits = torch.stack(prefill(open_runner(model(family), triton_ops), TOKENS, chunk=61))
    torch.testing.assert_close(
        logits, tiny.reference_logits(model(family), TOKENS), rtol=0, atol=3e-4
    )


async def test_services_give_the_text_that_cpus_give(cluster, model, triton_ops, monkeypatch):
    target, draft = model(**SMALL), model(noise=0.1, **SMALL)
    on_cpu = await cluster.orchestrator([await cluster.target(target, device="cpu")])
    monkeypatch.setattr(service, "open_device", lambda *_: triton_ops)
    on_gpu = await cluster.serve(target, draft)
    monkeypatch.setattr("orchestrator.fleet.sessions._PROPOSE_SECONDS", 600)
    request = {"token_ids": [5, 6, 7, 5, 6], "max_tokens": 10, "ignore_eos": True, "seed": 3}
    cases = [
        {"temperature": 0.7, "top_p": 0.9, "gamma": 3},
        {"temperature": 1, "logit_bias": {6: 2}},
        {"temperature": 0, "gamma": 2, "rule": "google"},
    ]
    for case in cases:
        response = await on_gpu.generate(**request, **case, timeout=600)
        assert response.token_ids == (await on_cpu.generate(**request, **case)).token_ids
        assert response.num_accepted_draft_tokens > 0
    await cluster.wait_until_empty()


@pytest.mark.parametrize("rule", ["coupled", "deepmind"])
async def test_a_draft_that_works_ahead_waits_once_and_guesses_the_same(
    cluster, model, rule, monkeypatch
):
    draft = (await cluster.draft(model())).service
    request = v1.ProposeRequest(
        context=v1.Context(session_id="s", append=TOKENS),
        decoding=v1.Decoding(rule=rule, sampling=v1.Sampling(seed=1)),
        gamma=5,
    )
    proposals, waits, download = [], [], draft.ops.download
    monkeypatch.setattr(draft.ops, "download", lambda tensors: waits.append(1) or download(tensors))
    for steps_ahead, expected_waits in ((1, 5), (32, 1)):
        waits.clear()
        draft.proposer = Proposer(steps_ahead)
        proposals.append((await draft.Propose(request, b"")).proposal)
        assert len(waits) == expected_waits
    assert proposals[0].tokens == proposals[1].tokens
    assert proposals[0].distributions == proposals[1].distributions


def test_few_shapes_need_a_graph():
    padded = set()
    for rows, blocks, outputs in itertools.product(range(1, 513, 3), repeat=3):
        if blocks <= rows >= outputs - 1:
            shape = graphs.pad(Shape(rows, blocks, outputs - 1))
            assert rows <= shape.rows >= shape.outputs >= outputs - 1
            assert shape.blocks >= blocks
            padded.add(shape)
    assert len(padded) < 150


def test_layers_on_several_devices_give_the_same_logits(model, triton_ops, monkeypatch):
    folder = model(num_hidden_layers=3, **SMALL)
    if torch.cuda.device_count() > 1:
        ops = open_device("cuda:0,1")
        layout = {"model.embed_tokens": 0, "model.layers.0": 0, "model.layers.1": 1}
        layout |= dict.fromkeys(["model.layers.2", "model.norm", "model.rotary_emb", "lm_head"], 1)
        monkeypatch.setattr(placement, "device_map", lambda *_: layout)
    elif torch.cuda.is_available():
        pytest.skip("needs two GPUs, or none")
    else:  # two names for the CPU stand in for two GPUs
        ops = CudaOps([torch.device("cpu"), torch.device("cpu", 1)])
        devices = iter([ops.devices[0], ops.devices[1], ops.devices[1]])
        monkeypatch.setattr(llama, "device_of", lambda _: next(devices))
    runner = open_runner(folder, ops, cache_bytes=None)
    logits = torch.stack(prefill(runner, TOKENS[:20], chunk=12))
    torch.testing.assert_close(
        logits, tiny.reference_logits(folder, TOKENS[:20]), rtol=0, atol=3e-4
    )


def test_a_70b_model_spreads_over_the_cards_that_it_needs():
    config = transformers.LlamaConfig(
        vocab_size=128256,
        hidden_size=8192,
        intermediate_size=28672,
        num_hidden_layers=80,
        num_attention_heads=64,
        num_key_value_heads=8,
    )

    def place(cards, gigabytes):
        devices = [torch.device("cuda", index) for index in range(cards)]
        ops = SimpleNamespace(
            devices=devices, device=devices[0], free_memory=lambda _: gigabytes * 2**30
        )
        return placement.device_map("70B", config, torch.bfloat16, ops)

    assert place(2, 180) == {"": torch.device("cuda", 0)}
    layers = [card for name, card in place(4, 78).items() if ".layers." in name]
    assert layers == sorted(layers)
    assert all(15 <= layers.count(card) <= 23 for card in range(4))
    with pytest.raises(SetupError, match=r"70B needs 131\.4 GB of memory; 96\.0 GB are free"):
        place(4, 24)


async def test_running_out_of_memory_fails_one_request(cluster, model, monkeypatch):
    client = await cluster.serve(model())
    runner = cluster.nodes[0].service.runner
    prepare = runner.prepare

    def tight(spans, tokens=None):
        if sum(span.rows for span in spans) > 100:
            raise torch.OutOfMemoryError
        return prepare(spans, tokens)

    request = {"token_ids": [5, 6], "max_tokens": 300, "ignore_eos": True, "seed": 0}
    expected = await client.generate(**request)
    monkeypatch.setattr(runner, "prepare", tight)
    stream = client.stream(**request)
    tokens = list((await anext(stream)).token_ids)
    with pytest.raises(Overloaded, match="out of memory"):
        await client.generate(token_ids=TOKENS * 2)
    assert (
        tokens + [token async for part in stream for token in part.token_ids] == expected.token_ids
    )
    await cluster.wait_until_empty()


@pytest.mark.parametrize("name", ["cuda:99", "gpu", "cuda:"])
def test_a_device_that_is_not_there_is_refused(name):
    with pytest.raises(SetupError, match=f"--device.* '?{name}"):
        open_device(name)


def test_every_kernel_compiles_for_a100_and_h100():
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    command = [sys.executable, "-m", "tests.support.compile_triton"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    compiled = [line.split() for line in result.stdout.splitlines()]
    kernels = [
        "rms_norm",
        "swiglu",
        "rotate_and_store",
        "attend",
        "combine",
        "rank_chunks",
        "merge_chunks",
    ]
    assert {(sm, name) for sm, name, _ in compiled} == set(itertools.product(["80", "90"], kernels))
    assert max(int(shared) for *_, shared in compiled) <= 99 * 1024  # what consumer cards have
