"""Experts, Gemma 4, hybrids and the general path: transformers' text, on one rank and on two."""

import asyncio
import itertools
import subprocess

import psutil
import pytest
import torch

from specserve.client import Client
from specserve.errors import SetupError
from specserve.protocol.decoding import RULES
from tests.support import processes, tiny

PROMPTS = [[5, 40, 41, 42, 7, 40, 41, 42, 9, 40] * copies for copies in (1, 5, 17)]
GREEDY = {"max_tokens": 60, "temperature": 0, "ignore_eos": True}


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("family", [*tiny.RECENT, "opt", "granitemoe"])
@pytest.mark.long
async def test_greedy_text_in_a_crowd_and_through_a_failover(cluster, model, family, ranks):
    folder = model(family)
    first = await cluster.target(folder, tensor_parallel_size=ranks, device="cpu")
    drafts = [await cluster.draft(name) for name in (model(family, noise=0.08), "lookup")]
    clients = [await cluster.orchestrator([first], [draft]) for draft in drafts]
    expected = [tiny.reference_greedy(folder, prompt, 60) for prompt in PROMPTS]

    cases = list(itertools.product(clients, RULES, [None, 4], range(len(PROMPTS))))
    replies = await asyncio.gather(
        *(c.generate(token_ids=PROMPTS[i], rule=r, gamma=g, **GREEDY) for c, r, g, i in cases)
    )
    assert [reply.token_ids for reply in replies] == [expected[case[-1]] for case in cases]
    assert any(reply.num_accepted_draft_tokens for reply in replies)

    stream = clients[0].stream(token_ids=PROMPTS[1], gamma=1, **GREEDY)
    tokens = list((await anext(stream)).token_ids)
    second = await cluster.replace(first, folder, device="cpu")
    assert tokens + [token async for part in stream for token in part.token_ids] == expected[1]
    assert second.service.engine.rows > len(PROMPTS[1]), "the stream had ended before the failure"


@pytest.mark.long
async def test_two_ranks_share_quantised_weights(cluster, model):
    folder, request = model("qwen3_moe", hidden_size=128), {"token_ids": PROMPTS[1], "logprobs": 0}
    firsts = []
    for ranks in (1, 2):
        target = await cluster.target(
            folder, tensor_parallel_size=ranks, quantization="int8", device="cpu"
        )
        reply = await (await cluster.orchestrator([target])).generate(**request, **GREEDY)
        firsts.append(torch.tensor([each.logprob for each in reply.logprobs[:3]]))
    torch.testing.assert_close(*firsts, rtol=0, atol=0.03)


@pytest.mark.parametrize("family", ["llama-odd", "bloom"])
async def test_heads_that_do_not_divide_are_refused(cluster, model, family):
    folder = model(family) if family != "bloom" else model(family, n_head=3)
    with pytest.raises(SetupError, match="3 attention heads cannot be divided by --tensor-par"):
        await cluster.target(folder, tensor_parallel_size=2, device="cpu")
    assert not [c for c in psutil.Process().children() if "parallel.worker" in str(c.cmdline())]


@pytest.mark.long
def test_a_replica_dies_with_any_of_its_ranks_and_its_streams_move(model):
    folder, ports = model("qwen3_5_moe"), [processes.free_port() for _ in range(4)]
    flags = (
        "--model",
        folder,
        "--tensor-parallel-size",
        2,
        "--device",
        "cpu",
        "--log-level",
        "error",
    )
    with processes.Processes() as running:
        first = running.start("target", *flags, "--port", ports[0], stderr=subprocess.PIPE)
        targets = ",".join(f"127.0.0.1:{port}" for port in ports[:2])
        running.start(
            "orchestrator",
            "--targets",
            targets,
            "--port",
            ports[2],
            "--http-port",
            ports[3],
            "--target-wait",
            120,
        )
        processes.wait_for_replicas(address := f"127.0.0.1:{ports[2]}", 1, 0)
        (worker,) = psutil.Process(first.pid).children()
        listening = [
            c for p in (worker, worker.parent()) for c in p.net_connections() if not c.raddr
        ]
        assert {connection.laddr.ip.removeprefix("::ffff:") for connection in listening} == {
            "127.0.0.1"
        }

        with Client(address) as client:
            stream = client.stream(token_ids=PROMPTS[0], **GREEDY | {"max_tokens": 400})
            tokens = list(next(stream).token_ids)
            worker.kill()
            assert first.wait(5) != 0
            second = running.start("target", *flags, "--port", ports[1])
            tokens += [token for part in stream for token in part.token_ids]
        assert tokens == tiny.reference_greedy(folder, PROMPTS[0], 400)
        processes.wait_for_replicas(address, 1, 0)
        (worker,) = psutil.Process(second.pid).children()
        second.kill()
        processes.wait_for(lambda: not worker.is_running() or worker.status() == "zombie", 10)
