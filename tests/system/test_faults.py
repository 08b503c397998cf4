"""Faults that must stay small: each harms at most its own request, and says why."""

import asyncio
import logging
import socket
import subprocess
import sys
from pathlib import Path

import grpc
import openai
import pytest
import torch
from safetensors.torch import load_file, save_file

import draft_service.main
from specserve import v1
from specserve.errors import SpecserveError, Unavailable
from specserve.rpc.server import Listening
from tests.support import processes, tiny
from tests.support.cluster import until
from tests.support.engine import open_runner, prefill
from tests.support.scripted import recite

ROOT = Path(__file__).parents[2]
ENDLESS = {"max_tokens": 10**5, "extra_body": {"ignore_eos": True}}
POISON = 300
SLOT_GB = 512 / 2**30


@pytest.fixture(scope="module")
def overflowing(tmp_path_factory):
    """A float16 model in which one token's values are past the type's range."""
    folder = tiny.save_model(tmp_path_factory.mktemp("overflowing"), dtype=torch.float16)
    weights = {k: v.clone() for k, v in load_file(f"{folder}/model.safetensors").items()}
    weights["model.embed_tokens.weight"][:, 0] = 0
    weights["model.embed_tokens.weight"][POISON, 0] = 100
    weights["model.layers.0.self_attn.v_proj.weight"][:, 0] = 60000
    save_file(weights, f"{folder}/model.safetensors", {"format": "pt"})
    return folder


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # of Triton's interpreter
def test_an_overflow_reaches_only_the_rows_that_see_it(overflowing, each_ops):
    runner, tokens = open_runner(overflowing, each_ops), [5, 6, 7, 8, 9]
    rows = torch.stack(prefill(runner, [*tokens, POISON, 10]))
    torch.testing.assert_close(rows[:5], torch.stack(prefill(runner, tokens)), rtol=0, atol=0.01)
    assert rows[5:].isnan().all()


async def test_only_the_request_that_overflows_fails(cluster, overflowing):
    start, options = list(range(10, 74)), {"temperature": 0, "max_tokens": 8, "ignore_eos": True}
    calm = await (await cluster.serve(overflowing)).generate(token_ids=[*start[:33], 5], **options)
    client = await cluster.serve(overflowing, overflowing, http_port=0)
    with pytest.raises(SpecserveError, match="not finite; if it runs in float16"):
        await client.generate(token_ids=[*start[:35], POISON, *start], **options, gamma=2)
    assert cluster.metric("failovers_total", service="target") == 0
    after = await client.generate(token_ids=[*start[:33], 5], **options)
    assert (after.token_ids, after.usage.cached_tokens) == (calm.token_ids, 32)
    with pytest.raises(openai.UnprocessableEntityError, match="not finite"):
        await (await cluster.openai()).completions.create(model="", prompt=[POISON])


async def test_an_overflow_in_a_later_plain_step_fails_after_the_tokens_before(
    cluster, overflowing, monkeypatch
):
    monkeypatch.setattr("orchestrator.speculation.planner.Planner.plain_steps", lambda *_: 4)
    client, tokens = await cluster.serve(overflowing), []
    request = {"token_ids": [5], "temperature": 0, "max_tokens": 9, "ignore_eos": True}
    # Each token bars itself, so they come in this order.
    request |= {"logit_bias": {7: 100, 8: 88, 9: 76, POISON: 64}, "repetition_penalty": 2}
    with pytest.raises(SpecserveError, match="not finite"):
        async for part in client.stream(**request):
            tokens.append(part.token_ids)
    assert tokens == [[7], [8, 9, POISON]]


async def test_a_guess_that_overflows_changes_nothing(cluster, overflowing, model):
    client = await cluster.serve(overflowing, model())
    recite(cluster.nodes[0], [5], [POISON])
    request = {"token_ids": [5], "temperature": 0, "max_tokens": 8, "ignore_eos": True}
    plain = await client.generate(**request, gamma=0)
    assert (await client.generate(**request, gamma=3)).token_ids == plain.token_ids

    request |= {"logit_bias": {POISON: 100}, "gamma": 3}  # now the guess is right
    assert (await client.generate(**request, stop_token_ids=[POISON])).token_ids == [POISON]
    with pytest.raises(SpecserveError, match="not finite"):
        await client.generate(**request)


def test_a_rollback_in_the_middle_of_a_targets_first_prompt(model):
    address = f"127.0.0.1:{(port := processes.free_port())}"
    with processes.Processes() as running, grpc.insecure_channel(address) as channel:
        folder = model(max_position_embeddings=100_000)
        running.start("target", "--model", folder, "--port", port, "--log-level", "error")
        target = v1.TargetStub(channel)
        target.Info(v1.ModelInfoRequest(), wait_for_ready=True, timeout=60)
        context = v1.Context(session_id="s", append=[5, 6, 7] * 30_000)
        reading = target.Verify.future(v1.VerifyRequest(context=context))
        processes.wait_for(lambda: target.Info(v1.ModelInfoRequest()).cache_tokens_used)
        assert target.Rollback(v1.RollbackRequest(session_id="s", keep=3)).length == 3
        assert reading.code() == grpc.StatusCode.ABORTED
        greedy = v1.Decoding(sampling=v1.Sampling(temperature=0))
        request = v1.VerifyRequest(context=v1.Context(session_id="s", keep=3), decoding=greedy)
        assert target.Verify(request).corrections == tiny.reference_greedy(folder, [5, 6, 7], 1)


async def test_a_request_that_waits_for_cache_counts_its_prefix_once(cluster, model):
    client = await cluster.orchestrator([await cluster.target(model(), cache_gb=640 * SLOT_GB)])
    prompts = [[*range(10, 74), *[token] * 170] for token in range(100, 106)]
    replies = await asyncio.gather(
        *(client.generate(token_ids=p, max_tokens=30, ignore_eos=True) for p in prompts)
    )
    assert max(reply.usage.cached_tokens for reply in replies) == 64


@pytest.mark.parametrize("is_stuck", [False, True])
async def test_when_the_drain_time_runs_out_every_client_is_told(cluster, model, is_stuck):
    client = await cluster.serve(model(max_position_embeddings=100_000), http_port=0)
    api = await cluster.openai()

    async def read():
        async for _ in await api.completions.create(model="", prompt="the", **ENDLESS, stream=True):
            started.set()

    started, stuck, batcher = asyncio.Event(), [], cluster.nodes[0].service.batcher
    whole = api.completions.create(model="", prompt="the", **ENDLESS)
    calls = asyncio.gather(
        client.generate("the", ignore_eos=True), whole, read(), return_exceptions=True
    )
    await started.wait()
    await until(lambda: cluster.front.service.open_requests == 3)
    if is_stuck:
        batcher.submit = stuck.append
    await cluster.front.stop()
    by_grpc, by_http, streamed = await calls
    assert (type(by_grpc), by_http.status_code, type(streamed)) == (
        Unavailable,
        503,
        openai.APIError,
    )
    assert all("drain time has run out" in str(error) for error in (by_grpc, by_http, streamed))
    await asyncio.sleep(0.1)
    vars(batcher).pop("submit", None)
    for call in stuck:
        batcher.submit(call)
    await cluster.wait_until_empty()


async def test_a_client_that_hangs_up_leaves_no_error_in_the_log(cluster, model, caplog):
    client = await cluster.serve(model(max_position_embeddings=100_000), http_port=0)
    api = await cluster.openai()
    async with await api.completions.create(
        model="", prompt="the", **ENDLESS, stream=True
    ) as stream:
        await anext(stream)
    parts = client.stream("the", ignore_eos=True)
    await anext(parts)
    await parts.aclose()
    await until(lambda: cluster.metric("requests_total", outcome="cancelled") == 2)
    await asyncio.sleep(0.1)
    assert [record for record in caplog.records if record.levelno > logging.INFO] == []


async def test_an_exception_counts_as_an_error(cluster, model, monkeypatch):
    client = await cluster.serve(model(), http_port=0)
    monkeypatch.setattr("orchestrator.text.output.Output._finish", lambda _: 1 / 0)
    with pytest.raises(SpecserveError, match="the server's log has the cause"):
        await client.generate("the", max_tokens=3)
    api = await cluster.openai()
    with pytest.raises(openai.APIError, match="the server's log has the cause"):
        async for _ in await api.completions.create(model="", prompt="the", seed=0, stream=True):
            pass
    assert cluster.metric("requests_total", outcome="internal") == 2


async def test_a_name_may_be_grpcs_or_fail_to_resolve(cluster, model, caplog, monkeypatch):
    def lookup(host, *arguments, real=socket.getaddrinfo, **options):
        if host == "typo.test":
            raise socket.gaierror("no such name")
        return real(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", lookup)
    monkeypatch.setattr("orchestrator.fleet.pool._RESOLVE_SECONDS", 0.01)
    names = [f"dns:///{(await cluster.target(model())).address}", "typo.test:50052"]
    client = await cluster.orchestrator(names, wait=False, target_wait=5)
    assert (await client.generate("the", max_tokens=1)).token_ids
    await asyncio.sleep(0.1)
    assert caplog.text.count("typo.test:50052 does not resolve (no such name)") == 1


async def test_the_example_draft_needs_only_the_protos(cluster, model, tmp_path):
    protos = [f"specserve/v1/{name}.proto" for name in ("common", "draft")]
    outputs = [f"--{kind}_out={tmp_path}" for kind in ("python", "grpc_python")]
    protoc = [sys.executable, "-m", "grpc_tools.protoc", f"-I{ROOT}/protos"]
    subprocess.run([*protoc, *outputs, *protos], check=True)
    (tmp_path / "specserve/__init__.py").touch()  # it hides the installed package
    address = f"127.0.0.1:{processes.free_port()}"
    command = [sys.executable, ROOT / "examples/draft/draft.py", address]
    draft = cluster.enter_context(subprocess.Popen(command, env={"PYTHONPATH": str(tmp_path)}))
    cluster.callback(draft.kill)

    client = await cluster.orchestrator([await cluster.target(model())], [address])
    recite(cluster.nodes[0], [5], [*range(10, 20)] * 6)
    (replica,) = cluster.front.fleet.drafts.ready
    served = replica.info
    await asyncio.sleep(7)  # long enough for frequent pings to have it hang up
    for options in ({"gamma": 4}, {"gamma": 4, "rule": "google"}, {}):
        reply = await client.generate(token_ids=[5], max_tokens=60, **options)
        assert reply.token_ids == [*range(10, 20)] * 6
        assert reply.num_accepted_draft_tokens > 30 or not options
    assert replica.info is served  # it was never greeted again


class CarelessDraft:
    async def Info(self, request, caller):
        return v1.ModelInfoResponse()

    async def Propose(self, request, caller):
        return v1.ProposeResponse(proposal=v1.Proposal(tokens=[5]))

    async def Release(self, request, caller):
        return v1.ReleaseResponse()


async def test_the_log_names_the_field_that_a_draft_leaves_out(cluster, model, caplog):
    draft = await cluster.fake(draft_service.main, CarelessDraft())
    client = await cluster.orchestrator([await cluster.target(model())], [draft])
    await client.generate("the", max_tokens=9, ignore_eos=True, gamma=2)
    assert caplog.text.count("was dropped: proposal.parents must have an entry") == 1


async def test_the_client_notices_a_peer_that_has_gone_silent(cluster, model):
    await cluster.serve(
        model(max_position_embeddings=100_000), listening=Listening(drain_seconds=0)
    )
    silent = asyncio.Event()

    async def copy(reader, writer):
        while data := await reader.read(2**16):
            if not silent.is_set():
                writer.write(data)
        writer.close()

    async def relay(reader, writer):
        theirs, onward = await asyncio.open_connection("127.0.0.1", cluster.front.server.port)
        await asyncio.gather(copy(reader, onward), copy(theirs, writer), return_exceptions=True)

    proxy = await asyncio.start_server(relay, "127.0.0.1")
    cluster.callback(proxy.close)
    client = await cluster.client(f"127.0.0.1:{proxy.sockets[0].getsockname()[1]}")
    with pytest.raises(Unavailable):
        async for _ in client.stream("the", ignore_eos=True, timeout=40):
            silent.set()
