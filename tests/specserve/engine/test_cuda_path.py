"""The engine on the CUDA ops: on a GPU if there is one, and otherwise in Triton's interpreter."""

import asyncio
from types import SimpleNamespace

import pytest
import torch
import transformers

from specserve import v1
from specserve.engine import engine
from specserve.engine.devices import open_device
from specserve.engine.kernels.cuda.ops import CudaOps
from specserve.engine.layers import builder
from specserve.engine.loader import placement
from specserve.engine.sampling import masks
from specserve.errors import Overloaded, SetupError
from specserve.options import build_request
from specserve.protocol import proposals
from tests.support import tiny
from tests.support.engine import Sequence, compute, open_runner, prefill, prepare
from tests.support.recorder import RecordingOps

pytestmark = pytest.mark.triton
TOKENS = list(range(3, 83))
SMALL = {"num_attention_heads": 2, "num_key_value_heads": 1}  # the interpreter is slow


@pytest.mark.parametrize("family", ["llama-odd", "qwen3", "gemma2", "bloom"])
def test_logits_match_transformers(model, triton_ops, family):
    logits = torch.stack(prefill(open_runner(model(family), triton_ops), TOKENS, chunk=61))
    torch.testing.assert_close(
        logits, tiny.reference_logits(model(family), TOKENS), rtol=0, atol=3e-4
    )


@pytest.mark.parametrize("family", ["gpt_oss", "gemma4", "gemma4-moe", "qwen3_5_moe"])
def test_a_kept_branch_of_a_tree_matches_transformers(model, triton_ops, family):
    runner = open_runner(model(family), triton_ops)
    sequence = Sequence(runner)
    sequence.extend(TOKENS[:11], tree=[(8, -1), (9, -1), (10, 0), (11, 1)])
    node = compute(runner, sequence)[-1]
    sequence.extend([9, 11, 12])
    expected = tiny.reference_logits(model(family), sequence.tokens)[-2:]
    logits = torch.stack([node, *compute(runner, sequence)])
    torch.testing.assert_close(logits, expected, rtol=0, atol=3e-4)


def test_only_a_prompts_last_row_passes_the_layers_that_share_keys(model, triton_ops):
    runner = open_runner(model("gemma4"), triton_ops)
    (sequence := Sequence(runner)).extend(TOKENS[:20])
    actual = prepare(runner, [(sequence, 20, 1)])().cpu()
    expected = tiny.reference_logits(model("gemma4"), TOKENS[:20])[-1:]
    torch.testing.assert_close(actual, expected, rtol=0, atol=3e-4)


async def test_services_give_the_text_that_cpus_give(cluster, model, triton_ops, monkeypatch):
    target, draft = model(**SMALL), model(noise=0.1, **SMALL)
    on_cpu = await cluster.orchestrator([await cluster.target(target, device="cpu")])
    monkeypatch.setattr(engine, "open_device", lambda *_: triton_ops)
    on_gpu = await cluster.serve(target, draft)
    monkeypatch.setattr("orchestrator.fleet.placement.PROPOSE_SECONDS", 600)
    request = {"token_ids": [5, 6, 7, 5, 6], "max_tokens": 10, "ignore_eos": True, "seed": 3}
    cases = [
        {"temperature": 0.7, "top_p": 0.9, "gamma": 3},
        {"temperature": 1, "logit_bias": {6: 2}, "gamma": 1, "repetition_penalty": 1.2},
        {"temperature": 0, "gamma": 2, "rule": "google"},
    ]
    for case in cases:
        response = await on_gpu.generate(**request, **case, timeout=600)
        assert response.token_ids == (await on_cpu.generate(**request, **case)).token_ids
        assert response.num_accepted_draft_tokens > 0
    await cluster.wait_until_empty()


KINDS = [
    {},
    {"gamma": None},
    {"top_p": 0.9, "top_k": 5, "logit_bias": {6: 2}, "repetition_penalty": 1.2, "min_tokens": 9},
    {"regex": "[a-z]+", "ignore_eos": False},
    {"logprobs": 3},
    {"rule": "google"},
]


@pytest.mark.parametrize("family", ["llama", "gpt_oss", "qwen3_5_moe"])
async def test_a_round_has_a_budget_that_does_not_grow_with_the_batch(
    cluster, model, monkeypatch, family
):
    """Through the services' own threads, with every kind of setting in one batch."""
    monkeypatch.setattr(engine, "open_device", lambda *_: RecordingOps(max_rows=256))
    starts = (cluster.target, cluster.draft)
    target, draft = [(await start(model(family), cache_gb=0.3)).service for start in starts]

    async def cost(service, ops, request):
        before, answered = ops.counts.copy(), asyncio.get_running_loop().create_future()
        service.batcher.submit(service._call("test", request, answered.set_result))
        outcome = (await answered).outcome
        assert not (outcome.failures or outcome.deferred or ops.faults)
        return ops.counts - before

    async def costs(kinds):
        """Of a second round, whose kept token must move in the cache."""
        count, chain = len(kinds), v1.Proposal(tokens=[5], parents=[-1])
        chain.distributions.add(tokens=[5], probabilities=[1])
        fork, trees, openings = v1.Proposal(tokens=[5, 70], parents=[-1, -1]), [], []
        for entry, kind in enumerate(kinds):
            request = build_request(**kind)
            decoding = v1.Decoding(sampling=request.sampling, rule=request.rule, prompt_length=1)
            decoding.min_tokens = request.min_tokens
            decoding.constraint.CopyFrom(request.constraint)
            openings.append(
                v1.Opening(entry=entry, decoding=decoding, logprobs=kind.get("logprobs"))
            )
            trees.append(
                proposals.from_message(chain if request.rule else fork, request.rule or "coupled")
            )
        for keep, new in ((0, [9]), (1, [70, 71])):
            batch = v1.Batch(sessions=range(count), keeps=[keep] * count, counts=[len(new)] * count)
            batch.MergeFrom(v1.Batch(tokens=new * count, openings=[] if keep else openings))
            verify = v1.VerifyBatchRequest(batch=batch)
            proposals.pack(trees, verify.proposals)
            propose = v1.ProposeBatchRequest(batch=batch, gammas=[3] * count)
            spent = [
                await cost(target, target.engine.ops, verify),
                await cost(draft, draft.proposer.ops, propose),
            ]
        return spent

    monkeypatch.setattr(masks, "_LEAST_PATIENCE_SECONDS", 60)
    plain, mixed = await costs([{}] * 2), await costs(KINDS)
    assert (await costs([{}] * 48), await costs(KINDS * 8)) == (plain, mixed)
    assert [(spent["syncs"], spent["captures"]) for spent in plain + mixed] == [(1, 0), (3, 0)] * 2
    budget = [(spent["launches"], spent["uploads"], spent["downloads"]) for spent in plain]
    moves = 1 + (family == "gpt_oss")  # in each tier of pages
    assert budget == [(2 + moves, 2 + moves, 1), (6, 6, 3)]
    assert mixed[0]["launches"] + mixed[0]["uploads"] < 70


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
        monkeypatch.setattr(builder, "device_of", lambda _: next(devices))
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
    runner = cluster.nodes[0].service.engine.runner
    prepare = runner.prepare

    def tight(shape, *spans):
        if shape.rows > 100:
            raise torch.OutOfMemoryError
        return prepare(shape, *spans)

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
