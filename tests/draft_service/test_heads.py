"""EAGLE-3 and DFlash: what they draft is what plain torch gives, and the text is the target's."""

import asyncio
import itertools
import random

import pytest
import torch

from orchestrator.speculation.planner import Planner
from specserve import v1
from specserve.client import Client
from specserve.engine import engine
from specserve.engine.kernels.cpu.ops import CpuOps
from specserve.errors import InvalidRequest, SetupError
from specserve.protocol.decoding import RULES
from specserve.protocol.hidden_states import StateLog
from specserve.rpc.server import Listening
from tests.support import processes, tiny
from tests.support.cluster import until
from tests.support.heads import RandomHead
from tests.support.recorder import RecordingOps

KINDS = ["eagle3", "dflash"]
PROMPT = random.Random(0).choices(range(4, 320), k=200)
BIAS = {40: 30, 42: 30, 44: 30}  # among so few tokens, a random head is often right
REQUEST = {"token_ids": PROMPT, "max_tokens": 30, "temperature": 0, "logit_bias": BIAS, "gamma": 3}
ROW_BYTES = 3 * 64 * 2


@pytest.fixture
def target(model):
    return model(num_hidden_layers=6)


@pytest.fixture
def serve(cluster, target, tmp_path, monkeypatch):
    async def start(kind, *layout, rounded=False, target=target, ranks=1, **options):
        monkeypatch.setattr(CpuOps, "draft_bits", 5 if rounded else None)
        head = RandomHead(
            tmp_path, target, kind, *layout, **{"depth": 2 if kind == "dflash" else 1} | options
        )
        draft = await cluster.draft(head.folder, target=None if layout else target)
        nodes = [await cluster.target(target, tensor_parallel_size=ranks)]
        return head, await cluster.orchestrator(nodes, [draft])

    return start


def check(head, rounds, blank=()):
    """Each draft token is the reference's best, but for the rounding of the states."""
    drafted = [(tokens, chain) for tokens, chain in rounds if chain]
    assert len(drafted) > 3
    for tokens, chain in drafted:
        logits = head.logits(tokens, chain[:-1], blank)[:, list(BIAS)]
        chosen = logits[range(len(chain)), [list(BIAS).index(token) for token in chain]]
        torch.testing.assert_close(chosen, logits.amax(1), rtol=0, atol=5e-3)
    rounds.clear()


@pytest.mark.parametrize(
    ("kind", "layout", "options"),
    [
        ("eagle3", (), {}),
        ("eagle3", ["speculators"], {"norm_before_residual": True, "norm_before_fc": True}),
        ("eagle3", ["speculators"], {"fc_norm": True, "norm_output": True, "depth": 2}),
        ("dflash", (), {}),
        ("dflash", ["speculators"], {"sample_from_anchor": True, "sliding_window": 20}),
    ],
)
async def test_drafts_are_the_reference_s_under_each_rule(serve, rounds, kind, layout, options):
    head, client = await serve(kind, *layout, **options)
    plain = await client.generate(**REQUEST | {"gamma": 0}, cache_salt="plain")
    for rule in RULES:
        reply = await client.generate(**REQUEST, rule=rule, cache_salt=rule)
        assert reply.token_ids == plain.token_ids and reply.num_accepted_draft_tokens
        check(head, rounds)


@pytest.mark.parametrize("kind", KINDS)
async def test_only_the_states_of_kept_tokens_cross_the_wire(serve, rounds, monkeypatch, kind):
    head, client = await serve(kind, depth=3 if kind == "dflash" else 1)
    added, add = [], StateLog.add

    def note(log, start, rows, *most):
        added.extend(range(start, start + len(rows) // ROW_BYTES) if most else ())
        add(log, start, rows, *most)

    monkeypatch.setattr(StateLog, "add", note)
    monkeypatch.setattr("orchestrator.fleet.sessions._BATCH_BYTES", 50 * ROW_BYTES)
    for rule in RULES:
        await client.generate(**REQUEST | {"temperature": 1, "seed": 1}, rule=rule, cache_salt=rule)
        assert added[: len(PROMPT) + 29] == list(range(1, len(PROMPT) + 30)) and len(added) <= 230
        added.clear()
    rounds.clear()
    await client.generate(**REQUEST)  # the prompt's states have needed several messages
    check(head, rounds)


async def test_plain_steps_give_their_states(serve, rounds, monkeypatch):
    _, client = await serve("eagle3")
    monkeypatch.setattr(Planner, "plan", lambda *_: None)
    logs, add = [], StateLog.add
    monkeypatch.setattr(StateLog, "add", lambda log, *rest: logs.append(log) or add(log, *rest))
    kept = []
    for steps in (1, 4):
        monkeypatch.setattr(Planner, "plain_steps", lambda *_, steps=steps: steps)
        rounds.clear()
        await client.generate(**REQUEST | {"gamma": None}, cache_prompt=False)
        kept.append((len(rounds), logs[-1].read(0, logs[-1].end)))
    (calls, (start, rows)), (fewer, states) = kept
    assert (calls, fewer, start, len(rows)) == (30, 9, 1, (len(PROMPT) + 29) * ROW_BYTES)
    assert states == (start, rows)


@pytest.mark.parametrize("kind", KINDS)
async def test_a_head_recovers_from_cache_hits_and_failures(serve, cluster, rounds, target, kind):
    head, client = await serve(kind)
    expected = (await client.generate(**REQUEST | {"gamma": 0})).token_ids
    reply = await client.generate(**REQUEST)  # only the target has the prompt
    assert reply.token_ids == expected and reply.usage.cached_tokens > 150
    check(head, rounds, blank=range(reply.usage.cached_tokens + 1))

    for _ in range(2):  # the second time, both have it
        reply = await client.generate(**REQUEST, cache_salt="both")
    check(head, rounds)
    assert reply.usage.cached_tokens > 150

    draft, first = cluster.nodes
    stream, tokens = client.stream(**REQUEST | {"max_tokens": 300}, cache_salt="moves"), []
    tokens += (await anext(stream)).token_ids
    await draft.server.stop(grace=0)
    await first.server.stop(grace=0)
    await cluster.draft(head.folder, Listening(port=draft.server.port), target=target)
    await until(lambda: cluster.front.fleet.drafts.ready)
    await cluster.target(target, Listening(port=first.server.port))
    rounds.clear()
    tokens += [token async for part in stream for token in part.token_ids]
    assert tokens[:30] == expected
    check(head, rounds[-8:])


@pytest.mark.parametrize("kind", KINDS)
async def test_a_crowd_gets_the_target_s_text(serve, cluster, kind):
    _, client = await serve(kind, rounded=True)
    settings = [
        {"temperature": 0},
        {"temperature": 1, "seed": 5},
        {"regex": "[a-z ]{40}", "seed": 1},
    ]
    cases = [
        {"token_ids": PROMPT[:length], "max_tokens": 40, "logit_bias": {40: 3, 42: 3}} | each
        for length, each in itertools.product((1, 9, 200), settings)
    ]
    plain = [await client.generate(**case, gamma=0, cache_prompt=False) for case in cases]
    replies = await asyncio.gather(
        *(client.generate(**case, gamma=gamma) for gamma in (None, 2, 30) for case in cases)
    )
    assert [reply.token_ids for reply in replies] == [reply.token_ids for reply in plain] * 3
    assert sum(reply.num_accepted_draft_tokens for reply in replies) > 20
    await cluster.wait_until_empty()


@pytest.mark.parametrize("kind", KINDS)
async def test_a_tree_is_drafted_within_its_prices(serve, cluster, kind):
    head, _ = await serve(kind)
    draft, tokens = cluster.nodes[0].service, PROMPT[:20]
    hidden = tiny.reference(head.target)(torch.tensor([tokens[:-1]]), output_hidden_states=True)
    rows = torch.cat([hidden.hidden_states[at][0] for at in head.layers], 1).bfloat16()
    decoding = {"sampling": {"temperature": 0, "logit_bias": BIAS}}
    batch = v1.Batch(sessions=[0], keeps=[0], counts=[20], tokens=tokens)
    batch.openings.add(decoding=decoding, is_planned=True)
    request = v1.ProposeBatchRequest(batch=batch, gammas=[4], prices={"nodes": [0] * 12})
    request.states.add(start=1, rows=rows.view(torch.int16).numpy().tobytes())
    answered = asyncio.get_running_loop().create_future()
    draft.batcher.submit(draft._call("test", request, answered.set_result))
    tree, paths = (await answered).proposals, []
    assert len(tree.tokens) == 12 > len(set(tree.parents)) > 2
    best = {}
    for token, parent in zip(tree.tokens, tree.parents, strict=True):
        paths.append([*(paths[parent] if parent >= 0 else ()), token])
        best.setdefault(parent, paths[-1])
    for path in best.values():
        assert path[-1] == list(BIAS)[head.logits(tokens, path[:-1])[-1, list(BIAS)].argmax()]


async def test_blanks_stay_blank_when_the_head_is_quantised(serve, cluster):
    await serve("eagle3", rounded=True)
    request = v1.ProposeRequest(context={"session_id": "s", "append": PROMPT[:9]}, gamma=3)
    assert not (await cluster.nodes[0].service.Propose(request, b"")).proposal.tokens


@pytest.mark.parametrize(("family", "ranks"), [("gpt_oss", 1), ("qwen3", 2)])
async def test_other_targets_give_their_states(serve, model, rounds, family, ranks):
    kinds = {"layer_types": None} if family == "gpt_oss" else {}
    target = model(family, num_hidden_layers=6, **kinds)
    head, client = await serve("eagle3", target=target, ranks=ranks)
    await client.generate(**REQUEST)
    check(head, rounds)


async def test_a_head_serves_only_the_replicas_that_give_states(cluster, target, tmp_path, rounds):
    """One spread over GPUs gives none, and nor does an older release."""

    async def stateless(*listening):
        node = await cluster.target(target, *listening)
        taps = node.service.engine.loaded.model.taps
        taps.hidden_size = taps.layer_count = 0
        return node

    head, first = RandomHead(tmp_path, target, "eagle3", depth=1), await stateless()
    drafts = [await cluster.draft(head.folder, target=target), await cluster.draft("lookup")]
    client, request = await cluster.orchestrator([first], drafts), REQUEST | {"max_tokens": 300}
    expected = (await client.generate(**request)).token_ids
    assert drafts[0].service.proposer.rows == 0

    second = await cluster.replace(first, target)
    rounds.clear()
    await client.generate(**REQUEST)
    check(head, rounds)

    stream = client.stream(**request)
    tokens = list((await anext(stream)).token_ids)
    await second.server.stop(grace=0)
    third = await stateless(Listening(port=second.server.port))
    assert tokens + [token async for part in stream for token in part.token_ids] == expected
    assert third.service.engine.rows > len(PROMPT), "the stream had ended before the failure"


async def test_a_head_for_another_target_is_refused(cluster, model, target, tmp_path, caplog):
    head = RandomHead(tmp_path, target, "dflash", depth=2)
    for other, reason in (
        (None, "does not name its target: give --target"),
        (model(), "made for a target with a depth of 6; .* has 2"),
        (model(hidden_size=128), "made for a target with a hidden size of 64; .* has 128"),
        (model(vocab_size=400), "made for a target with a vocabulary of 320; .* has 400"),
    ):
        with pytest.raises(SetupError, match=reason):
            await cluster.draft(head.folder, target=other)

    draft = await cluster.draft(head.folder, target=target)
    for other, reason in (
        (model(), "is for 6 layers of width 64, and target"),
        (model("gpt2"), "cannot give a head its hidden states"),
    ):
        client = await cluster.orchestrator([await cluster.target(other)], [draft])
        assert not (await client.generate(**REQUEST)).num_accepted_draft_tokens
        await until(lambda reason=reason: reason in caplog.text)
    with pytest.raises(InvalidRequest, match="hidden_layers must be 1 to 16 of the 0"):
        cluster.nodes[-1].service.check(v1.VerifyBatchRequest(hidden_layers=[1]))

    tiny.edit_json(f"{head.folder}/config.json", speculators_model_type="dspark")
    with pytest.raises(SetupError, match="it is a dspark head; supported are eagle3, dflash"):
        await cluster.draft(head.folder, target=target)


def test_a_log_of_states_is_the_last_run_that_it_was_given():
    rng, log, known = random.Random(0), StateLog((0,), 1), {}
    for _ in range(500):
        start = max(0, log.end + rng.choice([0, 0, 0, -3, 2, -90]))
        rows = [rng.randbytes(2) for _ in range(rng.randint(1, 30))]
        log.add(start, b"".join(rows), most_bytes=2 * 80)
        known = {at: row for at, row in known.items() if at < start and start - 1 in known}
        known = dict(sorted((known | dict(enumerate(rows, start))).items())[-80:])
        wanted = range(low := rng.randint(max(0, start - 90), start + 40), low + rng.randint(0, 50))
        first, data = log.read(wanted.start, wanted.stop)
        assert data == b"".join(known.get(at, b"") for at in wanted)
        assert not data or first == min(known.keys() & wanted)


@pytest.mark.triton
@pytest.mark.parametrize("kind", KINDS)
async def test_the_gpu_kernels_draft_the_same(
    cluster, target, tmp_path, rounds, triton_ops, monkeypatch, kind
):
    head = RandomHead(tmp_path, target, kind, depth=2 if kind == "dflash" else 1)
    nodes = [await cluster.target(target)]
    monkeypatch.setattr(engine, "open_device", lambda *_: triton_ops)
    client = await cluster.orchestrator(nodes, [await cluster.draft(head.folder, target=target)])
    await client.generate(**REQUEST | {"token_ids": PROMPT[:9], "max_tokens": 12, "gamma": 2})
    check(head, rounds)


@pytest.mark.triton
@pytest.mark.parametrize("kind", KINDS)
async def test_heads_and_their_target_keep_the_rules_of_graphs(serve, cluster, monkeypatch, kind):
    monkeypatch.setattr(engine, "open_device", lambda *_: RecordingOps(max_rows=128))
    _, client = await serve(kind)
    draft, target = cluster.nodes[0].service.proposer.ops, cluster.nodes[1].service.engine.ops
    captures = draft.counts["captures"], target.counts["captures"]
    launches = []
    for crowd in (1, 4):
        before = draft.counts["launches"], draft.counts["syncs"]
        request = {"token_ids": PROMPT[:5], "max_tokens": 8, "gamma": 2, "cache_prompt": False}
        await asyncio.gather(*(client.generate(**request) for _ in range(crowd)))
        launches.append(
            (draft.counts["launches"] - before[0]) / (draft.counts["syncs"] - before[1])
        )
    assert max(launches) <= 3 and not (draft.faults or target.faults)
    assert (draft.counts["captures"], target.counts["captures"]) == captures


@pytest.mark.long
def test_a_stream_outlives_the_processes_of_its_head_and_its_target(target, tmp_path):
    head = RandomHead(tmp_path, target, "eagle3", depth=1)
    ports = {name: processes.free_port() for name in ("draft", "target", "orchestrator")}
    flags = {"draft": ("--model", head.folder, "--target", target), "target": ("--model", target)}
    address, request = f"127.0.0.1:{ports['orchestrator']}", REQUEST | {"max_tokens": 300}
    with processes.Processes() as running, Client(address) as client:

        def start(name):
            return running.start(name, *flags[name], "--port", ports[name], "--threads", 1)

        services = {name: start(name) for name in flags}
        fleet = [f"--{name}s=127.0.0.1:{ports[name]}" for name in flags]
        running.start("orchestrator", *fleet, "--port", ports["orchestrator"], "--target-wait", 120)
        processes.wait_for_replicas(address, 1, 1)
        expected = client.generate(**request | {"gamma": 0}, cache_prompt=False).token_ids

        stream = client.stream(**request)
        parts = [next(stream)]
        for process in services.values():
            process.kill()
            process.wait()
        start("draft")
        processes.wait_for_replicas(address, 0, 1)
        start("target")
        parts += stream
        assert [token for part in parts for token in part.token_ids] == expected
        assert any(v1.ORIGIN_DRAFT in part.origins for part in parts[-20:])
        assert client.generate(**REQUEST).usage.cached_tokens, "it had ended before the failure"
