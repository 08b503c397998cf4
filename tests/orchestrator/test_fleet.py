"""Several replicas: routing, faults and load."""

import asyncio
import contextlib
import json
import random
import socket
import subprocess

import grpc
import pytest

import draft_service.main
from orchestrator.fleet import placement, pool
from specserve import v1
from specserve.errors import DeadlineExceeded, Unavailable
from specserve.rpc.server import Listening
from tests import soak
from tests.support import processes
from tests.support.cluster import until

REQUEST = {"token_ids": [5, 6, 7], "max_tokens": 200, "ignore_eos": True, "seed": 1, "gamma": 2}
SLOT_GB = 512 / 2**30  # of the default tiny model


async def rest_of(stream, first):
    return [*first.token_ids, *[token async for part in stream for token in part.token_ids]]


def counts(nodes):
    return [node.service.session_count for node in nodes]


def failovers(cluster, service):
    return cluster.metric("failovers_total", service=service)


async def test_requests_spread_and_return_to_their_prefix(cluster, model):
    targets = [await cluster.target(model(max_position_embeddings=100_000)) for _ in range(3)]
    client = await cluster.orchestrator(targets)
    for token in range(10, 16):
        request = {"token_ids": [token] * 200, "max_tokens": 1}
        cached = [(await client.generate(**request)).usage.cached_tokens for _ in range(3)]
        assert cached == [0, 192, 192]

    await cluster.wait_until_empty()
    streams = [client.stream(token_ids=[10] * 200, ignore_eos=True) for _ in range(9)]
    for stream in streams:
        await anext(stream)
    assert counts(targets) == [3, 3, 3]
    for stream in streams:
        await stream.aclose()


async def test_a_name_stands_for_replicas_that_come_and_go(cluster, model, monkeypatch):
    listed = []

    def lookup(host, port, *_, **__):
        assert host == "targets.test"
        if not listed:
            raise socket.gaierror
        return [
            (socket.AF_INET, socket.SOCK_STREAM, 0, "", (address, int(port))) for address in listed
        ]

    first = await cluster.target(model(), Listening("127.0.0.2"))
    await cluster.target(model(), Listening("127.0.0.3", first.server.port))
    monkeypatch.setattr(socket, "getaddrinfo", lookup)
    monkeypatch.setattr(pool, "_RESOLVE_SECONDS", 0.05)
    client = await cluster.orchestrator([f"targets.test:{first.server.port}"], wait=False)
    early = asyncio.create_task(client.generate(**REQUEST))

    targets = cluster.front.fleet.targets
    for addresses in (["127.0.0.2"], ["127.0.0.2", "127.0.0.3"], ["127.0.0.3"]):
        listed[:] = addresses
        await until(lambda: sorted(r.address.split(":")[0] for r in targets.ready) == listed)
    assert len((await early).token_ids) == 200
    await until(lambda: len(targets.replicas) == 1)


async def test_a_target_with_a_small_cache_shortens_no_output(cluster, model):
    small, port = await cluster.target(model(), cache_gb=192 * SLOT_GB), processes.free_port()
    client = await cluster.orchestrator([small, f"127.0.0.1:{port}"], wait=False)
    assert (await client.info()).context_length == 129
    large = await cluster.target(model(), Listening(port=port))
    await until(lambda: len(cluster.front.fleet.targets.ready) == 2)

    responses = await asyncio.gather(*(client.generate(**REQUEST) for _ in range(4)))
    expected = await client.generate(**REQUEST | {"gamma": 0})
    assert len(expected.token_ids) == 200
    assert [response.token_ids for response in responses] == [expected.token_ids] * 4
    for target in (small, large):
        assert target.server.registry.get_sample_value("specserve_rows_total") > 100
    assert failovers(cluster, "target") == 0


async def test_a_stream_waits_for_a_target_and_then_gives_up(cluster, model):
    client = await cluster.serve(model(), "lookup")
    expected, target = await client.generate(**REQUEST), cluster.nodes[1]
    stream = client.stream(**REQUEST)
    first = await anext(stream)
    await target.server.stop(grace=0)
    successor = await cluster.target(model(), Listening(port=target.server.port))
    assert await rest_of(stream, first) == expected.token_ids
    assert successor.server.registry.get_sample_value("specserve_rows_total") > 0

    cluster.front.fleet.patience = 0.2
    await successor.server.stop()
    with pytest.raises(Unavailable, match=r"no target has been available for 0\.2 s"):
        await client.generate(**REQUEST)


async def test_a_draining_target_finishes_its_sessions_and_gets_no_more(cluster, model):
    targets = [await cluster.target(model()) for _ in range(2)]
    client = await cluster.orchestrator(targets)
    stream = client.stream(**REQUEST | {"max_tokens": 500})
    first = await anext(stream)
    leaving = targets[counts(targets).index(1)]
    await leaving.server.drain(lambda: leaving.service.session_count)
    assert len(await rest_of(stream, first)) == 500
    assert failovers(cluster, "target") == 0
    assert leaving.address not in [replica.address for replica in cluster.front.fleet.targets.ready]


class HungDraft:
    def __init__(self, real):
        self.is_hung, self._real = True, real
        self.Release, self.Info = real.Release, real.Info

    async def Propose(self, request, caller):
        if self.is_hung:
            await asyncio.Event().wait()
        return await self._real.Propose(request, caller)


async def test_a_hung_draft_costs_only_speed_and_is_taken_back(cluster, model, monkeypatch):
    monkeypatch.setattr(placement, "PROPOSE_SECONDS", 0.01)
    draft = HungDraft((await cluster.draft(model())).service)
    client = await cluster.orchestrator(
        [await cluster.target(model())], [await cluster.fake(draft_service.main, draft)]
    )
    hung = await client.generate(**REQUEST)
    assert hung.num_draft_tokens == 0

    draft.is_hung = False
    monkeypatch.undo()
    await until(lambda: cluster.front.fleet.drafts.ready)
    recovered = await client.generate(**REQUEST)
    assert recovered.token_ids == hung.token_ids
    assert recovered.num_accepted_draft_tokens > 50


async def test_a_draft_that_fails_while_it_rests_is_taken_back(cluster, model):
    client = await cluster.serve(model(max_position_embeddings=100_000), "lookup")
    (replica,) = cluster.front.fleet.drafts.ready
    stream = client.stream(**REQUEST | {"max_tokens": None})
    await anext(stream)
    replica.rest(0.3)  # as when its address has left DNS for a moment
    await until(lambda: replica.link.cut_calls() or failovers(cluster, "draft"))
    await stream.aclose()
    await until(lambda: replica.is_ready)


async def test_a_request_does_not_queue_for_a_full_draft(cluster, model):
    target = await cluster.target(model(max_position_embeddings=100_000))
    draft = await cluster.draft(model(), cache_gb=320 * SLOT_GB)
    client = await cluster.orchestrator([target], [draft])

    async def fill_the_draft():
        while True:
            await draft.service.Propose(v1.ProposeRequest(context=context), b"")
            context.keep, context.append[:] = 250, []

    context = v1.Context(session_id="another orchestrator's", append=[9] * 250)
    filling = asyncio.create_task(fill_the_draft())
    await until(lambda: context.keep)
    request = REQUEST | {"token_ids": [5] * 100, "max_tokens": 20}
    crowded = await client.generate(**request)
    assert (crowded.num_draft_tokens, failovers(cluster, "draft")) == (0, 0)

    filling.cancel()
    await draft.service.Release(v1.ReleaseRequest(session_id=context.session_id), b"")
    alone = await client.generate(**request)
    assert alone.token_ids == crowded.token_ids
    assert alone.num_draft_tokens > 0


async def test_concurrent_prompts_that_differ_only_late_do_not_mix(cluster, model):
    calm = await cluster.serve(model())
    target = await cluster.target(model(), cache_gb=1024 * SLOT_GB)
    busy = await cluster.orchestrator([target], [await cluster.draft(model(noise=0.05))])
    rng, start = random.Random(0), list(range(10, 310))
    requests = [
        REQUEST
        | {"token_ids": [*start[: rng.choice([31, 32, 33, 200, 290])], index], "max_tokens": 12}
        | rng.choice([{}, {"gamma": None}, {"regex": "[a-m ]+", "ignore_eos": False}])
        for index in range(60)
    ]

    async def give_up(request):
        with contextlib.suppress(DeadlineExceeded):
            await busy.generate(**request, timeout=rng.uniform(0.001, 0.2))

    both = (call for r in requests for call in (give_up(r), busy.generate(**r)))
    for request, response in zip(requests, (await asyncio.gather(*both))[1::2], strict=True):
        assert response.token_ids == (await calm.generate(**request)).token_ids
    await cluster.wait_until_empty()


async def test_a_full_cache_evicts_and_recomputes(cluster, model):
    roomy = await cluster.serve(model())
    target = await cluster.target(model(), cache_gb=640 * SLOT_GB)
    draft = await cluster.draft(model(), cache_gb=640 * SLOT_GB)
    tight = await cluster.orchestrator([target], [draft])
    requests = [REQUEST | {"token_ids": [token] * 60, "max_tokens": 150} for token in range(10, 18)]
    responses = await asyncio.gather(*(tight.generate(**request) for request in requests))
    for request, response in zip(requests, responses, strict=True):
        assert response.token_ids == (await roomy.generate(**request)).token_ids
    assert (await target.info()).cache_tokens == 640
    await cluster.wait_until_empty()


async def test_a_client_that_stops_reading_blocks_nobody(cluster, model):
    client = await cluster.serve(model(max_position_embeddings=100_000))
    small_window = [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 1024)]
    async with grpc.aio.insecure_channel(cluster.front.server.address, small_window) as channel:
        endless = v1.GenerateRequest(token_ids=[5], ignore_eos=True, logprobs=20)
        stalled = v1.OrchestratorStub(channel).GenerateStream(endless)
        await stalled.read()
        assert len((await client.generate(**REQUEST | {"max_tokens": 1000})).token_ids) == 1000
        assert (
            0 < cluster.nodes[0].service.sessions.records["length"][0] < 500
        )  # its output is not piling up
    await cluster.wait_until_empty()


@pytest.mark.long
def test_streams_survive_every_kind_of_fault_and_a_change_of_model():
    processes.need_hosts()
    command = [*processes.PYTHON_IN_OWN_NETWORK, "-m", "tests.chaos", "--streams=60", "--faults=8"]
    result = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    assert result["faults"] == {"kill": 2, "partition": 2, "freeze": 2, "restart": 2}
    assert result["streams"] >= 60
    assert len(result["rolling_update"]) == 2  # streams by the version that they reported
    assert min(result["rolling_update"].values()) > 0
    assert min(result["failovers"]["draft"], result["failovers"]["target"]) > 0


@pytest.mark.long
def test_many_streams_with_a_third_cancelled():
    result = soak.soak(1500)
    assert result["outcomes"]["finished"] >= 1000
    assert result["outcomes"]["cancelled"] >= 250
    for _, warm, calm, _, beset in result["megabytes"].values():
        assert calm < warm + 15
        assert beset < calm + 200  # how near the other key gets to its limits depends on timing
