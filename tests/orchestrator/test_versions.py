"""Several models and versions behind one orchestrator."""

import asyncio
import contextlib
import logging
from unittest import mock

import httpx
import openai
import pytest

from draft_service.proposers.translating import TranslatingProposer
from specserve import v1
from specserve.errors import InvalidRequest, SpecserveError, Unavailable
from specserve.rpc.server import Listening
from tests.support import processes, tiny
from tests.support.cluster import until

PROMPT = [5, 6, 7]
GREEDY = {"token_ids": PROMPT, "temperature": 0, "ignore_eos": True, "max_tokens": 12}
PAUSED_AFTER = 3  # tokens: one that was read, and two that wait
MESSAGES = [{"role": "user", "content": "the fox"}]
SLOT_GB = 512 / 2**30


def greedy(folder):
    return tiny.reference_greedy(folder, PROMPT, 12)


def in_service(cluster):
    return len(cluster.front.fleet.targets.ready)


async def paused_stream(cluster, targets, **settings):
    """A stream that is not read until the test goes on, and so soon leaves its target's batch."""
    await cluster.orchestrator(targets, **settings)
    cluster.enter_context(mock.patch("orchestrator.speculation.planner._MOST_STEPS", 1))
    request = v1.GenerateRequest(token_ids=PROMPT, max_tokens=12, ignore_eos=True)
    request.sampling.temperature = 0
    stream = cluster.front.service.GenerateStream(request, b"")
    cluster.push_async_callback(stream.aclose)
    tokens = list((await anext(stream)).token_ids)
    await until(lambda: cluster.metric("output_tokens_total") == PAUSED_AFTER)
    return stream, tokens


async def test_a_paused_stream_never_goes_on_with_another_model(cluster, model):
    old = await cluster.target(model())
    stream, tokens = await paused_stream(cluster, [old], target_wait=0.5)
    new = await cluster.replace(old, model(seed=1))
    await asyncio.sleep(1)
    with pytest.raises(Unavailable, match=r"no target has been available for 0\.5 s"):
        async for part in stream:
            tokens += part.token_ids
    assert tokens == greedy(model())[:PAUSED_AFTER]
    assert new.server.registry.get_sample_value("specserve_rows_total") == 0


async def test_a_target_refuses_a_call_that_was_meant_for_its_predecessor(cluster, model):
    """The orchestrator may not have heard of the change yet."""
    target = await cluster.target(model())
    stream, _ = await paused_stream(cluster, [target], target_wait=0.3)
    target.service.engine.loaded = (await cluster.target(model(seed=1))).service.engine.loaded
    with pytest.raises(Unavailable):
        for _ in range(PAUSED_AFTER):
            await anext(stream)


async def test_a_stream_goes_on_when_its_version_comes_back(cluster, model):
    old = await cluster.target(model())
    stream, tokens = await paused_stream(cluster, [old])
    new = await cluster.replace(old, model(seed=1))
    await until(lambda: cluster.front.fleet.targets.replicas[0].info.model == model(seed=1))
    await cluster.replace(new, model())
    assert tokens + [t async for part in stream for t in part.token_ids] == greedy(model())


async def test_a_stream_moves_to_a_draining_replica_of_its_version(cluster, model):
    targets = [await cluster.target(model()) for _ in range(2)]
    stream, tokens = await paused_stream(cluster, targets, target_wait=1)
    for target in targets:
        await target.server.set_ready(False)
    await next(target for target in targets if target.service.session_count).server.stop(grace=0)
    assert tokens + [t async for part in stream for t in part.token_ids] == greedy(model())


async def test_a_change_of_model_fails_no_request_and_needs_no_restart(cluster, model):
    targets = [await cluster.target(model()) for _ in range(2)]
    client, texts = await cluster.orchestrator(targets, [await cluster.draft("lookup")]), []

    async def ask():
        while True:
            texts.append((await client.generate(**GREEDY)).token_ids)

    def upgraded():
        return sum(r.info.model == model(seed=1) for r in cluster.front.fleet.targets.ready)

    askers = asyncio.gather(*(ask() for _ in range(4)))
    await until(lambda: texts or askers.done())
    for count, target in enumerate(targets, 1):
        await target.server.drain(lambda target=target: target.service.session_count)
        await cluster.replace(target, model(seed=1))
        await until(lambda count=count: upgraded() == count or askers.done())
    await until(lambda: texts[-1] == greedy(model(seed=1)) or askers.done())
    askers.cancel()
    with contextlib.suppress(asyncio.CancelledError):
        await askers
    assert {tuple(text) for text in texts} == {tuple(greedy(model(seed=s))) for s in (0, 1)}


async def test_a_request_that_waits_for_its_first_token_takes_the_new_version(cluster, model):
    old = await cluster.target(model(), served_model_name="chat")
    await cluster.orchestrator([old], http_port=0)
    api = await cluster.openai()
    await old.server.stop(grace=0)
    request = {"prompt": PROMPT, "n": 3, "temperature": 0, "max_tokens": 12}
    extra = {"ignore_eos": True, "return_token_ids": True}
    waiting = asyncio.create_task(api.completions.create(model="chat", **request, extra_body=extra))
    await until(lambda: cluster.front.service.open_requests == 3)
    new = await cluster.replace(old, model(seed=1), served_model_name="chat")
    reply = await waiting
    assert [choice.token_ids for choice in reply.choices] == [greedy(model(seed=1))] * 3
    assert (reply.model, reply.system_fingerprint) == ("chat", (await new.info()).fingerprint)


@pytest.mark.parametrize("name", [None, "chat"])
async def test_the_version_with_most_replicas_serves_and_a_tie_changes_nothing(
    cluster, model, name
):
    ports = [processes.free_port() for _ in range(4)]
    client = await cluster.orchestrator([f"127.0.0.1:{port}" for port in ports], wait=False)
    for count, (seed, serving) in enumerate([(0, 0), (1, 0), (1, 1), (0, 1)], 1):
        listening = Listening(port=ports[-count])
        await cluster.target(model(seed=seed), listening, served_model_name=name)
        await until(lambda count=count: in_service(cluster) == count and cluster.front.is_ready)
        replies = await asyncio.gather(*(client.generate(**GREEDY) for _ in range(6)))
        assert [reply.token_ids for reply in replies] == [greedy(model(seed=serving))] * 6


async def test_an_edited_template_is_used_once_its_target_restarts(cluster, model):
    target = await cluster.target(model())
    client = await cluster.orchestrator([target])
    before = await client.generate(messages=MESSAGES, max_tokens=1)
    await cluster.replace(target, model(template="{{ messages[0].content }}"))
    after = await client.generate(messages=MESSAGES, max_tokens=1)
    assert after.usage.prompt_tokens == 3 < before.usage.prompt_tokens


@pytest.fixture
async def two(cluster, model):
    """Models with different tokenizers, each with a draft that only it fits."""
    pieces = model(tokenizer=tiny.sentencepiece_tokenizer(), template=None)
    targets = [
        await cluster.target(model(), served_model_name="org/bytes"),
        await cluster.target(pieces, served_model_name="pieces", max_model_len=100),
    ]
    drafts = [await cluster.draft(name) for name in (model(), pieces, "lookup")]
    client = await cluster.orchestrator(targets, drafts, http_port=0, target_wait=0.3)
    return client, {"org/bytes": model(), "pieces": pieces}


async def test_model_chooses_over_grpc_and_each_draft_serves_what_it_fits(two):
    client, folders = two
    for name, folder in [*folders.items()] * 4:
        reply, info = await client.generate(**GREEDY, model=name, gamma=3), await client.info(name)
        assert (reply.model, reply.token_ids) == (name, greedy(folder))
        assert reply.num_accepted_draft_tokens >= 6
        assert (info.target_model, info.draft_model, info.draft_replicas) == (name, folder, 1)
        assert info.models[0].system_fingerprint == reply.system_fingerprint
        assert {entry.name for entry in info.models} == set(folders)
    with pytest.raises(SpecserveError, match="'other' does not exist; the models are") as failure:
        await client.generate(**GREEDY, model="other")
    assert failure.value.code.name == "NOT_FOUND"


async def test_model_chooses_over_http(two, cluster):
    api = await cluster.openai()
    listed = {entry.id: entry async for entry in api.models.list()}
    assert {name: e.max_model_len for name, e in listed.items()} == {
        "org/bytes": 512,
        "pieces": 100,
    }
    for name, entry in listed.items():
        assert await api.models.retrieve(name) == entry
        stream = await api.completions.create(model=name, prompt="the", stream=True)
        reported = {(chunk.model, chunk.system_fingerprint) async for chunk in stream}
        assert reported == {(name, entry.system_fingerprint)}
    for call in (api.models.retrieve("x"), api.completions.create(model="x", prompt="the")):
        with pytest.raises(openai.NotFoundError) as failure:
            await call
        assert failure.value.code == "model_not_found"


async def test_a_model_that_is_down_is_not_answered_for_by_another(two, cluster):
    client, _ = two
    await cluster.nodes[1].server.stop(grace=0)
    await until(lambda: in_service(cluster) == 1)
    with pytest.raises(Unavailable, match="pieces"):
        await client.generate(**GREEDY, model="pieces")
    assert (await client.generate(**GREEDY, model="org/bytes")).model == "org/bytes"


async def test_a_prompt_that_only_an_absent_target_has_room_for_waits(cluster, model):
    small = await cluster.target(model(), cache_gb=192 * SLOT_GB)
    roomy = await cluster.target(model())
    client = await cluster.orchestrator([small, roomy], http_port=0, target_wait=0.3)
    await roomy.server.stop(grace=0)
    await until(lambda: in_service(cluster) == 1)
    async with httpx.AsyncClient(base_url=cluster.front.http.url) as http:
        assert (await http.post("/v1/completions", json={"prompt": [5] * 300})).status_code == 503

    cluster.front.fleet.patience = 30
    waiting = asyncio.create_task(client.generate(token_ids=[5] * 300, max_tokens=1))
    roomy = await cluster.replace(roomy, model())
    assert len((await waiting).token_ids) == 1
    await cluster.replace(roomy, model(), cache_gb=192 * SLOT_GB)
    with pytest.raises(InvalidRequest, match="the limit is 128 tokens"):
        await until(lambda: in_service(cluster) == 2)
        await asyncio.sleep(1)
        await client.generate(token_ids=[5] * 300)


@pytest.mark.parametrize("longer", ["target", "draft"])
async def test_either_tokenizer_may_have_extra_tokens_at_the_end(cluster, model, longer):
    extended = tiny.with_tokens(tiny.byte_level_tokenizer(), ["<tool_call>"], ["<|extra|>"])
    target, draft = model(tokenizer=extended), model()
    if longer == "draft":
        target, draft = draft, target
    client = await cluster.serve(target, draft, wait=False)
    await until(lambda: cluster.front.fleet.drafts.ready or cluster.following.done())
    assert not cluster.following.done()
    prompt = "the <tool_call> fox <|extra|>"
    for options in ({"ignore_eos": True}, {"regex": "(<tool_call>|a){9}"}):
        request = {"prompt": prompt, "seed": 1, "max_tokens": 20, **options}
        reply = await client.generate(**request, gamma=3)
        assert reply.token_ids == (await client.generate(**request, gamma=0)).token_ids
        assert reply.num_draft_tokens > 0


async def test_a_draft_that_fits_no_target_is_named_and_stops_nothing(
    cluster, model, caplog, monkeypatch
):
    monkeypatch.delattr(TranslatingProposer, "introduce")  # as in a draft of one's own
    other = model(tokenizer=tiny.word_tokenizer(320))
    client = await cluster.serve(model(), other, wait=False, draft_wait=60)
    await until(lambda: "token 2 is 'w2' in the draft and '!' in the target" in caplog.text)
    await until(lambda: cluster.front.is_ready)
    reply = await client.generate(**GREEDY, gamma=3)
    assert (reply.token_ids, reply.num_draft_tokens) == (greedy(model()), 0)
    assert (await client.info()).draft_replicas == 0
    assert [record.levelno for record in caplog.records] == [logging.ERROR]


DEFAULTS = {"temperature": 0.5, "top_k": 5, "top_p": 0.9, "min_p": 0.2, "repetition_penalty": 1.5}
NEUTRAL = {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0, "repetition_penalty": 1}


async def test_unset_sampling_fields_take_the_models_defaults(cluster, model):
    plain = await cluster.serve(model())
    tuned = await cluster.serve(model(generation=(("do_sample", True), *DEFAULTS.items())))
    request = {"token_ids": PROMPT, "seed": 1, "max_tokens": 60, "ignore_eos": True}
    for given in ({}, NEUTRAL, {"top_k": -1, "min_p": 0}, {"temperature": 0}, {"top_p": 0.5}):
        expected = await plain.generate(**request, **DEFAULTS | given)
        assert (await tuned.generate(**request, **given)).token_ids == expected.token_ids
    (entry,) = (await tuned.info()).models
    assert entry.default_sampling == v1.Sampling(**DEFAULTS)


async def test_suppressed_tokens_are_left_out_as_by_transformers(cluster, model):
    banned = greedy(model())[0]
    folder = model(generation=(("suppress_tokens", (banned, 10**6)),))
    client = await cluster.serve(folder, model(), http_port=0)
    assert banned not in greedy(folder)
    for options in ({"gamma": 0}, {"gamma": 3}, {"logit_bias": {banned + 1: 0}}):
        assert (await client.generate(**GREEDY, **options)).token_ids == greedy(folder)
    assert (await client.generate(**GREEDY, logit_bias={banned: 0})).token_ids == greedy(model())
    async with httpx.AsyncClient(base_url=cluster.front.http.url) as http:
        (entry,) = (await http.get("/v1/models")).json()["data"]
    assert entry["default_sampling"] == {"logit_bias": {str(banned): -100}}


async def test_a_model_that_asks_for_no_sampling_is_greedy_unless_told(cluster, model):
    client = await cluster.serve(model(generation=(("do_sample", False),)))
    request = GREEDY | {"temperature": None, "seed": 1}
    assert (await client.generate(**request)).token_ids == greedy(model())
    assert (await client.generate(**request | {"temperature": 1})).token_ids != greedy(model())
