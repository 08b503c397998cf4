"""What evaluation tools need: the prompt's log probabilities, and its tokens."""

import asyncio
import math
import random

import httpx
import pytest
import torch

from specserve.errors import InvalidRequest
from specserve.options import build_request
from specserve.responses import join_responses
from tests.support import tiny


def reference(folder, tokens):
    return tiny.reference_logits(folder, tokens).log_softmax(-1)[:-1]


@pytest.mark.parametrize("length", [1, 2, 64, 65, 300])
async def test_prompt_logprobs_are_those_of_transformers_and_change_no_output(
    cluster, model, length
):
    client = await cluster.serve(model(), model(noise=0.2))
    tokens = random.Random(0).choices(range(2, 320), k=length)
    request = {"token_ids": tokens, "max_tokens": 6, "seed": 1, "repetition_penalty": 1.5}
    request |= {"regex": "[a-z]{20}", "gamma": 2}
    plain = await client.generate(**request)  # which also fills the prefix cache
    reply = await client.generate(**request, prompt_logprobs=3)
    assert (reply.token_ids, len(reply.logprobs)) == (plain.token_ids, 0)
    first, *entries = reply.prompt_logprobs
    assert [entry.token_id for entry in reply.prompt_logprobs] == tokens and math.isnan(
        first.logprob
    )
    for entry, row in zip(entries, reference(model(), tokens), strict=True):
        assert entry.logprob == pytest.approx(row[entry.token_id].item(), abs=1e-4)
        assert [other.token_id for other in entry.top] == row.topk(3).indices.tolist()

    alone = await client.generate(token_ids=tokens, max_tokens=0, prompt_logprobs=0, rule="google")
    assert (alone.finish_reason, len(alone.token_ids), alone.usage.total_tokens) == (
        "length",
        0,
        length,
    )
    assert [e.logprob for e in alone.prompt_logprobs][1:] == [e.logprob for e in entries]
    await cluster.wait_until_empty()


async def test_a_prompt_is_scored_a_few_rows_at_a_time_and_through_a_failover(cluster, model):
    target = await cluster.target(model())
    client, tokens, parts = await cluster.orchestrator([target]), [*range(2, 256)] * 2, []
    request = {"token_ids": tokens, "max_tokens": 0, "prompt_logprobs": 0}
    async for part in cluster.front.service.GenerateStream(build_request(**request), b""):
        parts.append(part)
        if len(parts) == 2:
            await cluster.replace(target, model())
    assert max(len(part.prompt_logprobs) for part in parts) < 64
    values = torch.tensor([entry.logprob for entry in join_responses(parts).prompt_logprobs[1:]])
    expected = reference(model(), tokens).gather(1, torch.tensor(tokens[1:])[:, None])[:, 0]
    assert torch.allclose(values, expected, atol=1e-4)
    assert (await client.generate("a", max_tokens=0)).usage.completion_tokens == 0


async def test_many_prompts_are_scored_a_few_at_a_time(cluster, model, monkeypatch):
    monkeypatch.setattr("orchestrator.speculation.planner._SCORING_MS", 0)  # as if rows were dear
    client = await cluster.serve(model())
    service, sizes = cluster.nodes[0].service, []
    check = service.check
    service.check = lambda request: sizes.append(len(request.proposals.tokens)) or check(request)
    request = {"token_ids": [7] * 200, "max_tokens": 1, "prompt_logprobs": 0}
    replies = await asyncio.gather(*(client.generate(**request) for _ in range(12)))
    assert {len(reply.prompt_logprobs) for reply in replies} == {200} and max(sizes) == 2 * 63


async def test_echo_as_lm_eval_asks_for_it(cluster, model):
    await cluster.serve(model(), http_port=0)
    api, text = await cluster.openai(), "the 日本 fox</s>jumps " * 9
    request = {"model": "", "prompt": text, "echo": True, "logprobs": 1, "temperature": 0}
    (choice,) = (
        await api.completions.create(**request, max_tokens=2, logit_bias={70: 100})
    ).choices
    scores, tokens = choice.logprobs, tiny.byte_level_tokenizer().encode(text).ids
    assert choice.text.startswith(text) and len(scores.tokens) == len(tokens) + 2
    assert scores.token_logprobs[0] is scores.top_logprobs[0] is None
    expected = reference(model(), tokens).gather(1, torch.tensor(tokens[1:])[:, None])[:, 0]
    assert scores.token_logprobs[1:-2] == pytest.approx(expected.tolist(), abs=1e-4)
    for token, offset in zip(scores.tokens, scores.text_offset, strict=True):
        assert token.startswith("bytes:") or choice.text.startswith(token, offset)

    stream = await api.completions.create(
        **request, max_tokens=2, logit_bias={70: 100}, stream=True
    )
    chunks = [chunk.choices[0] async for chunk in stream]
    assert "".join(chunk.text for chunk in chunks) == choice.text
    assert [at for chunk in chunks for at in chunk.logprobs.text_offset] == scores.text_offset

    extra = {"prompt_logprobs": 1}
    reply = await api.completions.create(model="", prompt=tokens, max_tokens=0, extra_body=extra)
    none, *ranked = reply.choices[0].prompt_logprobs
    assert (none, reply.choices[0].text, reply.choices[0].logprobs) == (None, "", None)
    assert ranked[0][str(tokens[1])]["logprob"] == scores.token_logprobs[1]


@pytest.mark.long
async def test_lm_eval_gets_the_log_likelihoods_of_its_own_hf_backend(cluster, model):
    from lm_eval.api.instance import Instance  # slow to import
    from lm_eval.models.huggingface import HFLM
    from lm_eval.models.openai_completions import LocalCompletionsAPI

    await cluster.serve(model(), http_port=0)
    pairs = [("the quick brown", " fox"), ("日本語の" * 20, "テキスト"), ("", "the dog")]
    requests = [Instance("loglikelihood", {}, pair, index) for index, pair in enumerate(pairs)]
    ours = LocalCompletionsAPI(
        f"{cluster.front.http.url}/v1/completions", model=model(), batch_size=2
    )
    found = await asyncio.to_thread(ours.loglikelihood, requests)
    expected = HFLM(model(), device="cpu", dtype="float32").loglikelihood(requests)
    assert found == [(pytest.approx(value, abs=1e-3), is_greedy) for value, is_greedy in expected]


async def test_tokenize_and_detokenize(cluster, model):
    client = await cluster.serve(model(), http_port=0)
    text = "naïve </s> fox " * 200  # more than the context
    tokens = tiny.byte_level_tokenizer().encode(text).ids
    assert (await client.tokenize(text), await client.detokenize(tokens)) == (tokens, text)
    assert (await client.tokenize(""), await client.detokenize([])) == ([], "")
    with pytest.raises(InvalidRequest, match="ids must be below 320"):
        await client.detokenize([320])
    async with httpx.AsyncClient(base_url=cluster.front.http.url) as http:
        for field in ("prompt", "content"):
            found = (await http.post("/tokenize", json={field: text})).json()
            assert found == {"count": len(tokens), "max_model_len": 512, "tokens": tokens}
        assert (await http.post("/detokenize", json={"tokens": tokens})).json()["prompt"] == text
        chat = {"messages": [{"role": "user", "content": "hi"}], "add_generation_prompt": False}
        found = (await http.post("/tokenize", json=chat)).json()
        assert await client.detokenize(found["tokens"]) == "<s>user: hi</s>"
        assert (await http.post("/detokenize", json={"tokens": [-1]})).status_code == 400
