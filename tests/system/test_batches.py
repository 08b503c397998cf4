"""Rounds as batches: what crosses the wire, and how many are in flight."""

import asyncio
import itertools
import json
import socket

import grpc
import pytest

import draft_service.main
import target_service.main
from orchestrator.fleet import sessions
from orchestrator.fleet.link import Credentials, Link
from orchestrator.speculation.planner import Planner
from specserve import v1
from specserve.errors import DeadlineExceeded, SpecserveError
from specserve.protocol import limits
from tests.support import tiny
from tests.support.cluster import until

GREEDY = v1.Decoding(sampling=v1.Sampling(temperature=0))
REQUESTS = [
    {"token_ids": [5, 6, seed] * (1 + seed * 4), "seed": seed, "max_tokens": 40 + seed} | options
    for seed, options in enumerate(
        [
            {"ignore_eos": True, "gamma": 3},
            {"ignore_eos": True},
            {"rule": "google", "gamma": 4, "logprobs": 2, "top_p": 0.9},
            {"rule": "deepmind", "gamma": 2, "temperature": 0},
            {"regex": "[a-m ]{60}", "gamma": 2, "logprobs": 0},
            {"gamma": 5, "frequency_penalty": 0.5, "logit_bias": {7: 3}, "min_tokens": 30},
        ]
        * 4
    )
]


def record(monkeypatch, node):
    requests, check = [], node.service.check
    monkeypatch.setattr(node.service, "check", lambda r: requests.append(r) or check(r))
    return requests


async def outputs(client, together):
    calls = (client.generate(**request) for request in REQUESTS)
    replies = await asyncio.gather(*calls) if together else [await call for call in calls]
    return [(reply.token_ids, reply.logprobs) for reply in replies]


async def test_a_round_is_one_call_and_settings_are_sent_once(cluster, model, monkeypatch):
    client = await cluster.serve(model(), model(noise=0.1))
    alone = await outputs(client, together=False)
    proposals, verifies = (record(monkeypatch, node) for node in cluster.nodes)
    assert await outputs(client, together=True) == alone
    assert sum(len(request.batch.openings) for request in verifies) == len(REQUESTS)
    assert len(verifies) < sum(len(request.batch.sessions) for request in verifies) / 5
    assert len(proposals) < sum(len(request.batch.sessions) for request in proposals) / 3
    await cluster.wait_until_empty()


class LoneTarget:
    def __init__(self, real):
        self.Verify, self.Rollback = real.Verify, real.Rollback
        self.Release, self.Info = real.Release, real.Info


async def test_two_half_batches_full_messages_and_lone_calls_change_no_output(
    cluster, model, monkeypatch
):
    client = await cluster.serve(model(), model(noise=0.1))
    expected, (draft, target) = await outputs(client, together=True), cluster.nodes
    draft.service.proposer.ops.hardware_id = "another machine"
    monkeypatch.setattr(Planner, "should_split", lambda *_: True)
    client, in_flight = await cluster.orchestrator([target], [draft]), set()
    together = asyncio.create_task(outputs(client, together=True))
    while not together.done():
        in_flight.update(
            len(loop._lanes) for loop in cluster.front.service.loops.by_target.values()
        )
        await asyncio.sleep(0.001)
    assert (await together, max(in_flight)) == (expected, 2)

    lone = await cluster.fake(target_service.main, LoneTarget(target.service))
    assert await outputs(await cluster.orchestrator([lone], [draft]), together=True) == expected
    monkeypatch.setattr(sessions, "_BATCH_BYTES", 8000)
    assert await outputs(client, together=True) == expected
    await cluster.wait_until_empty()


async def test_a_prompt_or_a_bad_entry_holds_up_no_other(cluster, model):
    target = await cluster.target(model())
    channel = await cluster.enter_async_context(grpc.aio.insecure_channel(target.address))
    stream, prompts = v1.BatchTargetStub(channel).VerifyBatch(), [[5] * 400, [6, 7], [320], [8]]
    batch = v1.Batch(id=7, sessions=range(4), keeps=[0, 0, 0, 3], counts=map(len, prompts))
    batch.tokens.extend(token for prompt in prompts for token in prompt)
    batch.openings.extend(v1.Opening(entry=entry, decoding=GREEDY) for entry in range(3))
    await stream.write(v1.VerifyBatchRequest(batch=batch, proposals=v1.Proposals(sizes=[0] * 4)))
    response = await stream.read()
    assert (response.outcome.id, response.outcome.deferred) == (7, [0])
    assert sorted((f.entry, f.code) for f in response.outcome.failures) == [(2, 3), (3, 5)]
    assert response.corrections[1:2] == tiny.reference_greedy(model(), [6, 7], 1)

    again = v1.Batch(sessions=[0], keeps=[400], counts=[0])
    while response.outcome.deferred:
        await stream.write(v1.VerifyBatchRequest(batch=again, proposals=v1.Proposals(sizes=[0])))
        response = await stream.read()
    assert response.corrections == tiny.reference_greedy(model(), [5] * 400, 1)
    assert target.service.session_count == 2
    stream.cancel()
    await cluster.wait_until_empty()


@pytest.mark.parametrize("threads", [1, 2])
async def test_several_orchestrators_share_passes(cluster, model, monkeypatch, threads):
    monkeypatch.setattr("specserve.engine.kernels.cpu.ops.CpuOps.passes_in_flight", threads)
    expected = await outputs(await cluster.serve(model(), model(noise=0.1)), together=True)
    draft, target = cluster.nodes
    clients = [await cluster.orchestrator([target], [draft]) for _ in range(3)]
    merged, serve = set(), target.service.batcher._serve
    target.service.batcher._serve = lambda job: merged.add(len(job.calls)) or serve(job)
    assert await asyncio.gather(*(outputs(client, True) for client in clients)) == [expected] * 3
    assert max(merged) > 1 or threads == 2
    await cluster.wait_until_empty()


class BrokenDraft:
    """It takes batches, and answers each in a different wrong way."""

    def __init__(self):
        self.answers = itertools.cycle(
            [
                {"outcome": {"failures": [{"entry": 0, "code": 5}]}, "proposals": {"sizes": [0]}},
                {"outcome": {"deferred": [9]}, "proposals": {"sizes": [0]}},
                {"outcome": {"passes": [{"prefill_rows": 1}]}, "proposals": {"sizes": [0]}},
                {"proposals": {"sizes": [2], "tokens": [5]}},
                {"proposals": {"sizes": [1], "tokens": [5], "parents": [3]}},
            ]
        )
        self.calls = 0

    async def Info(self, request, caller):
        return v1.ModelInfoResponse()

    async def ProposeBatch(self, read, write):
        while request := await read():
            response = v1.ProposeBatchResponse(proposals={"sizes": [0] * len(request.gammas)})
            if any(request.gammas):
                response, self.calls = v1.ProposeBatchResponse(**next(self.answers)), self.calls + 1
            response.outcome.id = request.batch.id
            await write(response)


async def test_a_broken_draft_of_batches_costs_only_speed(cluster, model, monkeypatch):
    monkeypatch.setattr("orchestrator.fleet.placement._PROBE_SECONDS", 0)
    draft = await cluster.fake(draft_service.main, BrokenDraft())
    client = await cluster.orchestrator([await cluster.target(model())], [draft])
    request = {"token_ids": [5, 6], "seed": 1, "max_tokens": 200, "ignore_eos": True}
    expected = await client.generate(**request, gamma=0)
    assert (await client.generate(**request, gamma=2)).token_ids == expected.token_ids
    assert draft.service.calls > 10


async def test_a_fault_in_one_job_does_not_end_the_replica(cluster, model, monkeypatch):
    client = await cluster.serve(model())
    with monkeypatch.context() as patch, pytest.raises(SpecserveError, match="log has the cause"):
        patch.setattr(cluster.nodes[0].service, "_respond", lambda *_: 1 / 0)
        await client.generate("the", max_tokens=3)
    assert (await client.generate("the", max_tokens=1)).token_ids
    await cluster.wait_until_empty()


async def test_a_batch_times_out_while_its_stream_is_still_connecting(cluster):
    silent = cluster.enter_context(socket.create_server(("127.0.0.1", 0)))
    link = Link("Draft", address := f"127.0.0.1:{silent.getsockname()[1]}", address, Credentials())
    link.takes_batches = True
    cluster.push_async_callback(link.close)
    with pytest.raises(DeadlineExceeded):
        await asyncio.wait_for(link.call_batch(v1.ProposeBatchRequest(), 0.2), 8)


async def test_past_the_most_sessions_the_least_recent_goes(cluster):
    draft = (await cluster.draft("lookup")).service
    for number in range(limits.MAX_SESSIONS + 1):
        context = v1.Context(session_id=str(number), append=[5])
        await draft.Propose(v1.ProposeRequest(context=context), b"")
    assert draft.session_count == limits.MAX_SESSIONS
    assert ("0", 0) not in draft.sessions.slots


async def test_a_trace_shows_the_three_services_on_one_timeline(cluster, model, tmp_path):
    client = await cluster.serve(model(), model(), trace_file=tmp_path / "trace.json")
    reply = await client.generate("the", max_tokens=20, ignore_eos=True, gamma=2)
    await until(lambda: cluster.front.service.open_requests == 0)
    events = json.loads((tmp_path / "trace.json").read_text())
    names = {e["pid"]: e["args"]["name"].split()[0] for e in events if e["ph"] == "M"}

    def spans(service, name):
        chosen = (e for e in events if (names[e["pid"]], e["name"]) == (service, name))
        return [(event["ts"], event["ts"] + event["dur"]) for event in chosen]

    calls, passes = spans("orchestrator", "VerifyBatch"), spans("target", "decode")
    assert len(calls) == len(passes) == reply.timings.rounds
    assert all(a < start < end < b for (a, b), (start, end) in zip(calls, passes, strict=True))
    steps = spans("draft", "decode")
    assert len(steps) == reply.num_draft_tokens
    assert steps[1][1] < passes[0][0] < steps[2][0]
