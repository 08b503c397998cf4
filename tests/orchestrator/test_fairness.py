"""No caller harms the others: not by its numbers, its grammars, or by filling the cache."""

import asyncio
import logging
import ssl
import threading
import time

import httpx
import pytest
import trustme

from orchestrator.fleet import placement
from specserve import grammar, v1
from specserve.errors import InvalidRequest, Overloaded
from specserve.rpc.security import Access, Tls
from specserve.rpc.server import Listening
from tests.support.cluster import until

REQUEST = {"token_ids": [5, 6, 7], "max_tokens": 20, "ignore_eos": True, "seed": 1}
SLOT_GB = 512 / 2**30  # of the default tiny model


async def with_keys(cluster, target, **settings):
    listening = Listening(access=Access(["crowd", "one"]), drain_seconds=0)
    await cluster.orchestrator([target], [], listening, **settings)
    return [await cluster.client(cluster.front.server.address, api_key=k) for k in ("crowd", "one")]


def start(cluster, client, requests):
    tasks = [asyncio.create_task(client.generate(**request)) for request in requests]
    cluster.push_async_callback(asyncio.wait, tasks)
    for task in tasks:
        cluster.callback(task.cancel)
    return tasks


async def test_a_key_that_fills_every_slot_shuts_out_only_itself(cluster, model):
    target = await cluster.target(model(max_position_embeddings=100_000))
    crowd, one = await with_keys(cluster, target, max_requests=8)
    start(cluster, crowd, [REQUEST | {"max_tokens": None}] * 8)
    await until(lambda: cluster.front.service.open_requests == 8)
    assert len((await one.generate(**REQUEST)).token_ids) == 20
    start(cluster, one, [REQUEST | {"max_tokens": None}] * 4)
    await until(lambda: cluster.front.service.open_requests == 12)
    for client in (crowd, one):
        with pytest.raises(Overloaded):
            await client.generate(**REQUEST)


async def test_a_crowd_adds_one_pass_to_the_rounds_of_another_key(cluster, model):
    target = await cluster.target(model(max_position_embeddings=100_000), cache_gb=0.1)
    crowd, one = await with_keys(cluster, target)
    start(cluster, crowd, [REQUEST | {"max_tokens": None}] * 900)
    await until(lambda: target.service.session_count == 900)
    jobs, serve, engine = [], target.service.batcher._serve, target.service.engine
    target.service.batcher._serve = lambda job: jobs.append(job) or serve(job)
    reply = await one.generate(**REQUEST)
    shared = [job for job in jobs if job.size == 901]
    assert len(shared) == reply.timings.rounds == 20
    assert max(job.size - len(job.deferred) for job in shared) == engine.ops.max_rows
    lengths = engine.sessions.records["length"][:900]
    assert lengths.max() - lengths.min() < lengths.max() - 3 - 5  # the crowd took turns meanwhile


async def test_a_full_cache_serves_the_oldest_first_and_each_key(cluster, model):
    target = await cluster.target(model(), cache_gb=640 * SLOT_GB)
    crowd, one = await with_keys(cluster, target, target_wait=0.1)
    ended, tasks = [], []
    for token in range(10, 22):
        request = REQUEST | {"token_ids": [token] * 100, "max_tokens": 300}
        tasks.extend(start(cluster, crowd, [request]))
        tasks[-1].add_done_callback(lambda _, token=token: ended.append(token))
        await until(lambda: target.service.session_count + len(ended) >= len(tasks))
    await one.generate(**REQUEST | {"token_ids": [9] * 100})
    assert len(ended) < 8
    await asyncio.gather(*tasks)
    assert ended == sorted(ended)
    assert cluster.metric("failovers_total", service="target") == 0  # busy is not failed


async def test_a_preempted_request_keeps_its_rounds_under_a_p_q_rule(cluster, model):
    draft = await cluster.draft(model(noise=0.1))
    roomy = await cluster.orchestrator([await cluster.target(model())], [draft])
    tight = await cluster.orchestrator(
        [await cluster.target(model(), cache_gb=640 * SLOT_GB)], [draft]
    )
    options = {"max_tokens": 150, "rule": "google", "gamma": 3}
    requests = [REQUEST | {"token_ids": [token] * 90} | options for token in range(10, 18)]
    replies = await asyncio.gather(*(tight.generate(**request) for request in requests))
    for request, reply in zip(requests, replies, strict=True):
        assert reply.token_ids == (await roomy.generate(**request)).token_ids


@pytest.mark.parametrize("gamma", [0, 2])
async def test_a_slow_grammar_holds_up_only_its_own_request(cluster, model, monkeypatch, gamma):
    client, allowed = await cluster.serve(model(), model()), grammar.GrammarState.allowed
    slow, quick = (
        {"prompt": "the", "regex": r, "seed": 1, "gamma": gamma} for r in ("[ab]{9}", "[a-z]{40}")
    )
    expected = [(await client.generate(**request)).text for request in (slow, quick)]
    is_stuck, may_go_on = threading.Event(), threading.Event()
    cluster.callback(may_go_on.set)

    def stuck(state, output, drafted):
        if b"[ab]" in state._constraint and len(output) > 2:
            is_stuck.set()
            may_go_on.wait()
        return allowed(state, output, drafted)

    monkeypatch.setattr(grammar.GrammarState, "allowed", stuck)
    tasks = start(cluster, client, [slow] * 3)
    await until(is_stuck.is_set)
    assert (await client.generate(**quick)).text == expected[1]
    assert not any(task.done() for task in tasks)
    may_go_on.set()
    assert [reply.text for reply in await asyncio.gather(*tasks)] == [expected[0]] * 3


async def test_a_token_that_makes_the_drafts_mask_slow_is_still_sent(cluster, model, monkeypatch):
    draft, allowed = (await cluster.draft(model())).service, grammar.GrammarState.allowed
    decoding = v1.Decoding(rule="google", prompt_length=1, constraint={"regex": "[a-z]{40}"})
    context, may_go_on = v1.Context(session_id="s", append=[5]), threading.Event()
    request = v1.ProposeRequest(context=context, decoding=decoding, gamma=3)
    await draft.Propose(request, b"")
    cluster.callback(may_go_on.set)

    def stuck(state, output, drafted):
        return allowed(state, output, drafted) if not drafted or may_go_on.wait() else None

    monkeypatch.setattr(grammar.GrammarState, "allowed", stuck)
    proposal = (await asyncio.wait_for(draft.Propose(request, b""), 20)).proposal
    assert len(proposal.tokens) == len(proposal.distributions) == 1


async def test_a_slow_grammar_that_fails_says_so(cluster, model, monkeypatch):
    client = await cluster.serve(model())

    def slow_failure(*_):
        end = time.thread_time() + 0.05
        while time.thread_time() < end:
            pass
        raise InvalidRequest("constraint: too complex")

    monkeypatch.setattr(grammar.GrammarState, "allowed", slow_failure)
    with pytest.raises(InvalidRequest, match="too complex"):
        await client.generate("the", regex="a+", timeout=5)


async def test_huge_schemas_that_compile_hold_up_no_new_request(cluster, model, monkeypatch):
    client, convert, may_go_on = await cluster.serve(model()), grammar.to_lark, threading.Event()
    cluster.callback(may_go_on.set)

    def slow(constraint, *rest):
        return convert(constraint, *rest) if constraint.regex or may_go_on.wait() else None

    monkeypatch.setattr(grammar, "to_lark", slow)
    start(cluster, client, [{"prompt": "the", "choices": [f"{n}" * 40_000]} for n in range(8)])
    await until(lambda: cluster.front.service.open_requests == 8)
    assert (await client.generate("the " * 10, regex="a{3}")).text == "aaa"
    assert (await client.generate(**REQUEST, stop=["x" * 1000] * 5)).token_ids


async def test_a_hung_draft_has_one_deadline_at_any_load(cluster, model, monkeypatch):
    monkeypatch.undo()  # the cluster's longer deadline
    client, timeouts = await cluster.serve(model(), "lookup"), set()
    (replica,) = cluster.front.fleet.drafts.ready
    call = replica.link.call_batch

    def timed(request, timeout):
        timeouts.update([timeout] * bool(request.gammas))
        return call(request, timeout)

    monkeypatch.setattr(replica.link, "call_batch", timed)
    requests = (REQUEST | {"token_ids": [5] * (1 + 2 * n), "gamma": 9} for n in range(200))
    await asyncio.gather(*(client.generate(**request) for request in requests))
    assert timeouts == {placement.PROPOSE_SECONDS} == {3}


async def test_each_certificate_has_a_prefix_cache(cluster, model, tmp_path, monkeypatch):
    monkeypatch.setattr("orchestrator.main.is_loopback", lambda _: False)
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca")

    def issue(name):
        leaf = authority.issue_cert("127.0.0.1")
        leaf.cert_chain_pems[0].write_to_path(tmp_path / f"{name}.crt")
        leaf.private_key_pem.write_to_path(tmp_path / f"{name}.key")
        return Tls(tmp_path / f"{name}.crt", tmp_path / f"{name}.key", tmp_path / "ca")

    listening = Listening(access=Access(tls=issue("server")), drain_seconds=0)
    await cluster.orchestrator([await cluster.target(model())], [], listening, http_port=0)
    first, second, cached = issue("first"), issue("second"), []
    for tls in (first, first, second):
        client = await cluster.client(cluster.front.server.address, tls=tls)
        cached.append(
            (await client.generate(token_ids=[7] * 100, max_tokens=1)).usage.cached_tokens
        )
    for tls in (second, issue("third")):
        context = ssl.create_default_context(cafile=tls.ca)
        context.load_cert_chain(tls.cert, tls.key)
        async with httpx.AsyncClient(verify=context, base_url=cluster.front.http.url) as http:
            reply = await http.post("/v1/completions", json={"prompt": [7] * 100, "max_tokens": 1})
        cached.append(reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"])
    assert [*map(bool, cached)] == [False, True, False, True, False]


@pytest.mark.parametrize(("shares", "said"), [(False, "get no prefix cache"), (True, "share one")])
async def test_strangers_share_a_cache_only_if_asked(
    cluster, model, monkeypatch, caplog, shares, said
):
    caplog.set_level(logging.INFO)
    monkeypatch.setattr("orchestrator.main.is_loopback", lambda _: False)
    client = await cluster.serve(model(), share_anonymous_cache=shares)
    replies = [await client.generate(token_ids=[7] * 100, max_tokens=1) for _ in range(2)]
    assert bool(replies[1].usage.cached_tokens) == shares
    assert f"anonymous callers {said}" in caplog.text
