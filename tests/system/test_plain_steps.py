"""Several steps of plain decoding in one call give what as many calls would."""

import asyncio

import grpc
import pytest

from orchestrator.speculation.planner import Planner
from specserve import v1
from specserve.responses import join_responses
from tests.support import tiny

OPTIONS = [
    {"temperature": 0},
    {"top_p": 0.9, "logprobs": 3, "trace": True},
    {"rule": "google", "logprobs": 0},
    {"frequency_penalty": 0.5, "repetition_penalty": 1.3, "logit_bias": {7: 3}},
    {"stop": ["e", "a"], "min_tokens": 6},
    {"stop_token_ids": list(range(100, 140)), "ignore_eos": False},
]
REQUESTS = [
    {"token_ids": [5, 6, seed] * (1 + seed), "seed": seed, "max_tokens": 45 + seed}
    | {"ignore_eos": True, "cache_prompt": False}
    | options
    for seed, options in enumerate(OPTIONS * 2)
]


async def read(client, request):
    parts = [part async for part in client.stream(**request)]
    whole = join_responses(parts)
    rounds = whole.timings.rounds
    whole.ClearField("timings")
    return len(parts), (whole, rounds)


@pytest.mark.parametrize("family", ["llama", "gpt_oss", "qwen3_5"])
async def test_replies_are_the_same(cluster, model, monkeypatch, family):
    client = await cluster.serve(model(family))
    monkeypatch.setattr(Planner, "plain_steps", lambda *_: 1)
    calls, expected = zip(*[await read(client, request) for request in REQUESTS], strict=True)
    tokens = cluster.metric("output_tokens_total")

    monkeypatch.setattr(Planner, "plain_steps", lambda *_: 4)
    fewer, alone = zip(*[await read(client, request) for request in REQUESTS], strict=True)
    assert alone == expected and sum(fewer) < sum(calls) / 3
    assert cluster.metric("output_tokens_total") == cluster.metric("gamma_count") == 2 * tokens
    together = await asyncio.gather(*(read(client, request) for request in REQUESTS))
    assert tuple(reply for _, reply in together) == expected
    await cluster.wait_until_empty()


async def test_a_crowd_may_fill_the_context(cluster, model, monkeypatch):
    monkeypatch.setattr(Planner, "plain_steps", lambda *_: 4)
    client = await cluster.orchestrator([await cluster.target(model(), max_model_len=64)])
    prompts = [[5 + size] * size for size in range(30, 37)]
    calls = (client.generate(token_ids=p, temperature=0, ignore_eos=True) for p in prompts)
    for prompt, reply in zip(prompts, await asyncio.gather(*calls), strict=True):
        assert reply.token_ids == tiny.reference_greedy(model(), prompt, 64 - len(prompt))


async def test_the_target_stops_at_an_end_and_computes_no_token_twice(cluster, model):
    target, prompt = await cluster.target(model()), [5, 6, 7]
    channel = await cluster.enter_async_context(grpc.aio.insecure_channel(target.address))
    stream, expected = (
        v1.BatchTargetStub(channel).VerifyBatch(),
        tiny.reference_greedy(model(), prompt, 30),
    )
    end = next(token for token in expected[5:] if token not in expected[:5])
    decoding = v1.Decoding(sampling={"temperature": 0}, end_token_ids=[end])

    async def verify(keep, tokens, steps, *openings):
        batch = v1.Batch(
            sessions=[0], keeps=[keep], counts=[len(tokens)], tokens=tokens, openings=openings
        )
        await stream.write(
            v1.VerifyBatchRequest(batch=batch, proposals={"sizes": [0]}, steps=steps)
        )
        return (await stream.read()).corrections

    assert await verify(0, prompt, 4, v1.Opening(decoding=decoding)) == expected[:4]
    assert await verify(3, expected[:4], 16) == expected[4 : expected.index(end) + 1]
    assert target.service.engine.rows == len(prompt) + expected.index(end)
    with pytest.raises(grpc.aio.AioRpcError, match="steps must be at most 16"):
        await verify(3, [], 17)
