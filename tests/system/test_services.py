"""The draft's and the target's own RPCs, and what all three servers share."""

import asyncio
import math
import random
import threading

import grpc
import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc

from orchestrator.speculation.planner import Plan, Planner
from specserve import v1
from specserve.errors import SetupError, SpecserveError, from_number
from specserve.protocol import proposals
from specserve.protocol.limits import MAX_TREE_NODES
from specserve.rpc.server import Listening
from tests.support import tiny

GREEDY = v1.Decoding(sampling=v1.Sampling(temperature=0))
PROMPT = list(range(10, 80))


async def open_channel(cluster, address):
    return await cluster.enter_async_context(grpc.aio.insecure_channel(address))


async def status_of(call):
    try:
        await call
    except grpc.aio.AioRpcError as error:
        return error.code()
    except SpecserveError as error:
        return error.code
    return grpc.StatusCode.OK


def verify(keep, append, **fields):
    context = v1.Context(session_id="s", keep=keep, append=append)
    return v1.VerifyRequest(context=context, decoding=GREEDY, **fields)


async def test_verify_rollback_and_release(cluster, model):
    target = v1.TargetStub(await open_channel(cluster, (await cluster.target(model())).address))
    a, b, c, d = tiny.reference_greedy(model(), PROMPT, 4)
    tree = v1.Proposal(tokens=[a + 1, a, b, b + 1], parents=[-1, -1, 1, 1])
    for _ in range(2):  # a call is safe to repeat
        verdict = await target.Verify(verify(0, PROMPT, proposal=tree))
        assert verdict.acceptance == [0, 1, 1, 0]
        assert [verdict.corrections[position] for position in (0, 2, 3)] == [a, b, c]
    for _ in range(2):
        assert (await target.Verify(verify(70, [a, b, c]))).corrections == [d]

    assert (await target.Rollback(v1.RollbackRequest(session_id="s", keep=40))).length == 40
    assert await status_of(target.Verify(verify(41, [1]))) == grpc.StatusCode.NOT_FOUND
    expected = tiny.reference_greedy(model(), PROMPT[:40], 1)
    assert (await target.Verify(verify(40, []))).corrections == expected
    await target.Release(v1.ReleaseRequest(session_id="s"))
    assert await status_of(target.Verify(verify(40, []))) == grpc.StatusCode.NOT_FOUND
    rollback = target.Rollback(v1.RollbackRequest(session_id="s", keep=0))
    assert await status_of(rollback) == grpc.StatusCode.NOT_FOUND
    await cluster.wait_until_empty()


async def test_propose_gives_gamma_tokens_and_their_q(cluster, model):
    node = await cluster.draft(model(), quantization="int8")
    draft = v1.DraftStub(await open_channel(cluster, node.address))
    decoding = v1.Decoding(rule="google", sampling=v1.Sampling(temperature=0.5))
    context = v1.Context(session_id="s", append=PROMPT)
    proposal = (
        await draft.Propose(v1.ProposeRequest(context=context, decoding=decoding, gamma=4))
    ).proposal
    assert proposal.parents == [-1, 0, 1, 2]
    logits = tiny.reference_logits(model(), [*PROMPT, *proposal.tokens])[-5:-1]
    for node, q in enumerate(proposal.distributions):
        assert (len(q.tokens), q.tokens[0], q.probabilities[0]) == (
            63,
            proposal.tokens[node],
            proposal.probabilities[node],
        )
        expected = (logits[node, list(q.tokens)] / 0.5).softmax(0)
        distance = (expected - expected.new_tensor(q.probabilities)).abs().sum() / 2
        assert distance < 0.1  # the draft is quantised


async def test_lookup_continues_a_quotation(cluster):
    draft = (await cluster.draft("lookup")).service
    context = v1.Context(session_id="s", append=[*PROMPT, 3, *PROMPT[:5]])
    prices = v1.Prices(nodes=[0.01 * count for count in range(12)])
    for request in (
        v1.ProposeRequest(context=context, gamma=12),
        v1.ProposeRequest(context=context, gamma=32, prices=prices),
    ):
        assert (await draft.Propose(request, b"")).proposal.tokens == PROMPT[5:17]


@pytest.mark.parametrize(
    ("ending", "expected"),
    [([1, 2, 3], [7, 6, 8]), ([5, 9], [2]), ([5], []), ([4, 2, 3], [6, 7, 8])],
)
async def test_lookup_prefers_long_then_recent_matches(cluster, ending, expected):
    draft = (await cluster.draft("lookup")).service
    context = v1.Context(session_id="s", append=[1, 2, 3, 7, 9, 2, 3, 8, 9, 2, 3, 6, 0, *ending])
    tree = v1.ProposeRequest(context=context, gamma=1, prices=v1.Prices(nodes=[0] * 8))
    assert sorted((await draft.Propose(tree, b"")).proposal.tokens) == sorted(expected)
    chain = v1.ProposeRequest(context=context, gamma=1)
    assert (await draft.Propose(chain, b"")).proposal.tokens == expected[:1]


async def test_drafting_ahead_saves_calls_and_keeps_the_text(cluster, model, monkeypatch):
    target, draft = await cluster.target(model()), await cluster.draft(model(noise=0.05))
    draft.service.proposer.ops.hardware_id = "another machine"
    requests, check = [], draft.service.check
    monkeypatch.setattr(draft.service, "check", lambda r: requests.append(r) or check(r))
    # Or a tiny target could finish plainly before the draft has read the prompt.
    has_read, propose, verify = threading.Event(), draft.service.serve, target.service.serve
    draft.service.batcher._serve = lambda job: (propose(job), has_read.set())[0]
    target.service.batcher._serve = lambda job: has_read.wait(30) and verify(job)
    client = await cluster.orchestrator([target], [draft])
    prices = v1.Prices(nodes=[0, 0], millisecond=1e-9)
    verify_ms = np.full(MAX_TREE_NODES + 1, 2000.0)
    plan = Plan(prices, verify_ms, True, 1e9, 0, 1e9, token_ms=1, saving_ms=1e9)
    monkeypatch.setattr(Planner, "plan", lambda *_: plan)

    request = {
        "token_ids": PROMPT,
        "max_tokens": 120,
        "ignore_eos": True,
        "seed": 1,
        "temperature": 0.5,
    }
    response = await client.generate(**request)
    assert response.token_ids == (await client.generate(**request, gamma=0)).token_ids
    assert requests[0].gammas == [0]  # it read the prompt while the target did
    waited_for = sum(not each.HasField("pending") for each in requests)
    assert waited_for < response.num_spec_steps / 2
    assert response.mean_acceptance_length > 1.7
    await cluster.wait_until_empty()


async def test_no_request_waits_for_a_remote_draft_to_read_its_prompt(cluster, model, monkeypatch):
    target, draft = await cluster.target(model()), await cluster.draft(model(noise=0.05))
    draft.service.proposer.ops.hardware_id = "another machine"
    monkeypatch.setattr(draft.service.batcher, "submit", lambda _: None)
    client = await cluster.orchestrator([target], [draft])
    response = await client.generate(token_ids=PROMPT, max_tokens=8, ignore_eos=True)
    assert len(response.token_ids) == 8
    assert cluster.front.fleet.drafts.ready  # the call did not end by timing out


@pytest.mark.parametrize("name", ["model", "lookup"])
async def test_sessions_of_a_dead_caller_expire(cluster, model, name):
    draft = (await cluster.draft(model() if name == "model" else name, session_ttl=0.2)).service
    await draft.Propose(v1.ProposeRequest(context=v1.Context(session_id="s", append=PROMPT)), b"")
    assert draft.session_count == 1
    await cluster.wait_until_empty()


async def test_health_and_reflection(cluster, model):
    await cluster.serve(model(), "lookup")
    addresses = [node.address for node in cluster.nodes] + [cluster.front.server.address]
    for name, address in zip(["Draft", "Target", "Orchestrator"], addresses, strict=True):
        channel, service = await open_channel(cluster, address), f"specserve.v1.{name}"
        for asked in ("", service):
            answer = await health_pb2_grpc.HealthStub(channel).Check(
                health_pb2.HealthCheckRequest(service=asked)
            )
            assert answer.status == answer.SERVING
        questions = [
            reflection_pb2.ServerReflectionRequest(**q)
            for q in ({"list_services": ""}, {"file_containing_symbol": service})
        ]
        call = reflection_pb2_grpc.ServerReflectionStub(channel).ServerReflectionInfo(
            iter(questions)
        )
        listed, described = [answer async for answer in call]
        assert service in [entry.name for entry in listed.list_services_response.service]
        assert described.file_descriptor_response.file_descriptor_proto


async def test_a_busy_port_is_not_shared(cluster):
    port = (await cluster.draft("lookup")).server.port
    with pytest.raises(
        SetupError, match=f"cannot listen on 127.0.0.1:{port}: Address already in use"
    ):
        await cluster.draft("lookup", Listening(port=port))


async def read_batch(call, method):
    kind = getattr(v1, f"{method.split('/')[1]}Response")
    (response,) = [kind.FromString(data) async for data in call]
    for failure in response.outcome.failures:
        raise from_number(failure.code, failure.details)


def mutate(message, rng):
    """Give one field, at any depth, an awkward value."""
    field = rng.choice(message.DESCRIPTOR.fields)
    current = getattr(message, field.name)
    integers = [0, 1, 2, 5, 31, 32, 33, 63, 64, 319, 320, 511, 512, 2**31 - 1, -1, -2]
    reals = [0, 1e-45, 1e-6, 0.5, 1, 100, -1, 3e38, math.inf, math.nan]
    texts = [
        "",
        "s",
        "t",
        "google",
        "(",
        "{",
        '{"type": "array"}',
        "a*",
        "\0",
        "🙂" * 300,
        "(a{999}){999}",
    ]
    by_type = {field.CPPTYPE_FLOAT: reals, field.CPPTYPE_BOOL: [True], field.CPPTYPE_STRING: texts}
    values = (
        [b"", b"x" * 99]
        if field.type == field.TYPE_BYTES
        else by_type.get(field.cpp_type, integers)
    )
    try:
        if field.message_type and field.message_type.GetOptions().map_entry:
            current[rng.choice(integers)] = rng.choice(reals)
        elif field.message_type:
            mutate(rng.choice([*current, current.add()]) if field.is_repeated else current, rng)
        elif not field.is_repeated:
            setattr(message, field.name, rng.choice(values))
        elif current and rng.random() < 0.6:
            current[rng.randrange(len(current))] = rng.choice(values)
        else:
            current[rng.randint(0, len(current)) :] = rng.choices(
                values, k=rng.choice([0, 1, 1, 70])
            )
    except ValueError:  # the wire cannot carry it
        mutate(message, rng)


async def test_generated_bad_requests_get_honest_answers(cluster, model):
    lookup = await cluster.draft("lookup")
    client = await cluster.serve(model(), model(noise=0.05))
    _, draft, target = cluster.nodes
    context, tree = (
        v1.Context(session_id="s", append=PROMPT),
        v1.Proposal(tokens=[4, 5, 6], parents=[-1, 0, 0]),
    )
    q = v1.Distribution(tokens=[4, 5], probabilities=[0.5, 0.5])
    chain = v1.Proposal(tokens=[4, 5], parents=[-1, 0], distributions=[q, q])
    prices, google = v1.Prices(nodes=[0.01] * 63), v1.Decoding(rule="google")
    proposing = [
        v1.ProposeRequest(context=context, gamma=3, decoding=google),
        v1.ProposeRequest(context=context, gamma=32, prices=prices),
        v1.ProposeRequest(
            context=context, gamma=32, prices=prices, pending=v1.Pending(proposal=tree, budget_ms=9)
        ),
    ]
    openings = [v1.Opening(is_planned=True, logprobs=1), v1.Opening(entry=1, decoding=google)]
    batch = v1.Batch(
        openings=openings, sessions=[4, 5], keeps=[0, 0], counts=[3, 2], tokens=PROMPT[:5]
    )
    verifying = v1.VerifyBatchRequest(batch=batch)
    pairs = ((tree, "coupled"), (chain, "google"))
    proposals.pack([proposals.from_message(*pair) for pair in pairs], verifying.proposals)
    drafting = v1.ProposeBatchRequest(batch=batch, gammas=[9, 2], prices=prices)
    ahead = v1.ProposeBatchRequest(gammas=[1], prices=prices, pending=v1.Pending(proposal=tree))
    ahead.batch.CopyFrom(
        v1.Batch(openings=openings[:1], sessions=[4], keeps=[0], counts=[1], tokens=[5])
    )
    calls = [
        (draft.address, "BatchDraft/ProposeBatch", ahead),
        *[(target.address, "BatchTarget/VerifyBatch", verifying)] * 2,
        *((node.address, "BatchDraft/ProposeBatch", drafting) for node in (draft, lookup)),
        *(
            (node.address, "Draft/Propose", request)
            for node in (draft, lookup)
            for request in proposing
        ),
        (
            target.address,
            "Target/Verify",
            v1.VerifyRequest(context=context, proposal=tree, logprobs=2),
        ),
        (
            target.address,
            "Target/Verify",
            v1.VerifyRequest(context=context, proposal=chain, decoding=google),
        ),
        (target.address, "Target/Verify", verify(60, [7])),
        (target.address, "Target/Rollback", v1.RollbackRequest(session_id="s", keep=65)),
        (target.address, "Target/Release", v1.ReleaseRequest(session_id="t")),
        (draft.address, "Draft/Info", v1.ModelInfoRequest()),
        *[
            (
                cluster.front.server.address,
                "Orchestrator/Generate",
                v1.GenerateRequest(prompt="the", max_tokens=4),
            )
        ]
        * 3,
    ]
    channels = {address: await open_channel(cluster, address) for address, _, _ in calls}
    innocent = {"token_ids": PROMPT, "max_tokens": 40, "seed": 1, "ignore_eos": True}
    expected, rng, seen = await client.generate(**innocent), random.Random(0), set()

    for _ in range(30):
        neighbour = asyncio.create_task(client.generate(**innocent))
        for address, method, template in rng.choices(calls, k=100):
            request = type(template).FromString(template.SerializeToString())
            for _ in range(rng.choice([1, 1, 2, 4])):
                mutate(request, rng)
            data = request.SerializeToString() if rng.random() < 0.97 else rng.randbytes(9)
            if "Batch" in method:
                rpc = channels[address].stream_stream(f"/specserve.v1.{method}")
                code = await status_of(read_batch(rpc(iter([data]), timeout=30), method))
            else:
                rpc = channels[address].unary_unary(f"/specserve.v1.{method}")
                code = await status_of(rpc(data, timeout=30))
            if getattr(request, "fingerprint", "") and code.name == "FAILED_PRECONDITION":
                continue
            assert code.name in ("OK", "INVALID_ARGUMENT", "NOT_FOUND"), (method, request)
            seen.add(code)
        assert (await neighbour).token_ids == expected.token_ids
    assert len(seen) == 3
