"""Input that is very large. benchmarks/sizes.py has its times and memory."""

import asyncio
import random
import threading
from collections import Counter

import grpc
import httpx
import pytest

from orchestrator.text import prompt
from orchestrator.text.detokenizer import Detokenizer
from specserve import grammar, v1
from specserve.errors import InvalidRequest
from tests.support import tiny


@pytest.fixture
async def client(cluster, model):
    return await cluster.serve(model(max_position_embeddings=100_000), http_port=0)


@pytest.mark.parametrize("field", ["prompt", "messages"])
async def test_a_text_is_tokenised_only_as_far_as_the_limit(client, monkeypatch, field):
    read, encode = [], prompt._encode
    monkeypatch.setattr(prompt, "_encode", lambda t, text: read.append(text) or encode(t, text))
    text = "zq" * 750_000
    given = {"prompt": text, "messages": [{"role": "user", "content": text}]}[field]
    with pytest.raises(InvalidRequest, match=f"{field} has 15000.. characters; the limit is 99999"):
        await client.generate(**{field: given})
    assert sum(map(len, read)) < 200_000


async def test_counting_in_pieces_refuses_nothing_that_fits(cluster, client, monkeypatch):
    monkeypatch.setattr(prompt, "_PIECE", 37)
    model, rng = cluster.front.fleet.catalog.elect(""), random.Random(0)
    for _ in range(50):
        text = " ".join(rng.choices(" ".join(tiny.CORPUS).split(), k=rng.randint(20, 300)))
        tokens, message = model.tokenizer.encode(text).ids, v1.GenerateRequest(prompt=text)
        model.context_length = len(tokens) + 1
        assert prompt.read_prompt(message, model)[:2] == (tokens, None)
        model.context_length -= 1
        with pytest.raises(InvalidRequest, match=f"the limit is {len(tokens) - 1} tokens"):
            prompt.read_prompt(message, model)


async def test_a_request_of_too_many_bytes_is_not_worth_retrying(client):
    with pytest.raises(InvalidRequest, match="the limit is 16777216"):
        await client.generate("a" * 2**24)


@pytest.mark.parametrize("route", ["/v1/completions", "/v1/chat/completions", "/generate"])
async def test_a_body_of_millions_of_values_is_not_parsed(cluster, client, route):
    async with httpx.AsyncClient(base_url=cluster.front.http.url) as http:
        for values in (b"0," * 3_000_000, b"[]," * 300_000):
            response = await http.post(route, content=b'{"metadata": [%s 0]}' % values)
            assert response.status_code == 413
            assert "2097152 commas or 262144 opening brackets" in response.text


@pytest.mark.parametrize("tokenizer", [tiny.byte_level_tokenizer(), tiny.sentencepiece_tokenizer()])
async def test_output_that_never_ends_a_character_is_not_held_back(cluster, model, tokenizer):
    await cluster.serve(model(tokenizer=tokenizer))
    *_, first, second, _ = tokenizer.encode("中").ids
    detokenizer = Detokenizer(cluster.front.fleet.catalog.elect(""), [], False, False)
    assert "".join(map(detokenizer.add, [first, second] * 700)) == "\ufffd" * 699
    assert detokenizer.flush() == "\ufffd"


async def test_a_grammar_is_compiled_once_by_each_service_and_holds_up_no_batch(
    cluster, model, monkeypatch
):
    threads, convert = [], grammar.to_lark

    def watched(*constraint):
        threads.append(threading.current_thread().name)
        return convert(*constraint)

    monkeypatch.setattr(grammar, "to_lark", watched)
    client = await cluster.serve(model(), model())
    for _ in range(2):
        assert len((await client.generate("the", regex="[a-z]{50}", gamma=2)).text) == 50
    assert len(threads) == 3
    assert not {"batcher", threading.current_thread().name} & set(threads)


async def test_a_burst_of_calls_is_not_cancelled(cluster):
    draft = await cluster.draft("lookup")
    with grpc.insecure_channel(draft.address) as channel:
        release = v1.DraftStub(channel).Release
        await asyncio.to_thread(release, v1.ReleaseRequest())
        # The server shares this event loop, so all of them arrive before it can take one.
        calls = [release.future(v1.ReleaseRequest(), timeout=60) for _ in range(4000)]
        codes = await asyncio.to_thread(lambda: Counter(call.code().name for call in calls))
    assert codes == {"OK": 4000}
