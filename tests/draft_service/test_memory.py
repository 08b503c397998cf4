"""Lookup in earlier outputs."""

import random

import numpy as np
import pytest

from draft_service.trees import memory
from specserve import v1

PROMPT, OUTPUT = list(range(10, 30)), list(range(100, 140))


@pytest.fixture
async def draft(cluster):
    return (await cluster.draft("lookup")).service


async def propose(draft, tokens, scope, prices=True):
    request = v1.ProposeRequest(
        context={"session_id": "s", "append": tokens, "cache_scope": scope},
        decoding={"prompt_length": min(len(tokens), len(PROMPT))},
        gamma=32,
        prices={"nodes": [0] * 32} if prices else None,
    )
    proposal = (await draft.Propose(request, b"")).proposal
    await draft.Release(v1.ReleaseRequest(session_id="s"), b"")
    return list(proposal.tokens)


async def test_an_output_is_recalled_only_in_its_own_scope(draft):
    assert await propose(draft, PROMPT + OUTPUT, b"a") == []
    for scope in (b"", b"b", b"a\0"):
        assert await propose(draft, PROMPT + OUTPUT[:5], scope) == []
    assert await propose(draft, PROMPT, b"a") == OUTPUT[:32]
    assert await propose(draft, [7, *OUTPUT[:5]], b"a") == OUTPUT[5:37]
    assert await propose(draft, PROMPT[:7], b"a") == [], "only a prompt's end is kept"
    assert await propose(draft, PROMPT, b"a", prices=False) == []


async def test_the_memory_forgets_the_oldest_and_never_mixes_scopes(draft):
    tables, rng = draft.tables, random.Random(0)
    await propose(draft, PROMPT + OUTPUT, b"a")
    size = tables.memory.nbytes
    filler = np.array([*PROMPT, *rng.choices(range(200, 300), k=60)] * (memory.TOKENS // 80), "u4")
    for _ in range(2):
        memory.remember(tables.memory, tables.shared[0]["remembered"], np.uint64(1), filler)
        tables.shared["remembered"] += len(filler)
    assert await propose(draft, PROMPT, b"a") == []
    await propose(draft, PROMPT + OUTPUT[::-1], b"a")
    assert await propose(draft, PROMPT, b"a") == OUTPUT[::-1][:32]
    assert tables.memory.nbytes == size


async def test_a_salt_keeps_guesses_apart_through_the_services(cluster, model, rounds, monkeypatch):
    monkeypatch.setattr("orchestrator.speculation.planner._ALLOWANCE", 1000)
    monkeypatch.setattr("orchestrator.speculation.planner._EXPLORING", 1000)
    monkeypatch.setattr("orchestrator.speculation.planner._BEST_ACCEPTANCE", 1000)
    client = await cluster.serve(model(), "lookup")
    request = {
        "token_ids": PROMPT,
        "max_tokens": 80,
        "ignore_eos": True,
        "temperature": 3,
        "seed": 1,
    }
    for salt, recalls in (("a", False), ("b", False), ("a", True)):
        rounds.clear()
        await client.generate(**request, cache_salt=salt)
        await cluster.wait_until_empty()
        assert any(set(drafted) - set(tokens) for tokens, drafted in rounds) == recalls


async def test_an_output_is_remembered_to_its_last_token(cluster, model, monkeypatch):
    monkeypatch.setattr("orchestrator.speculation.planner._ALLOWANCE", 1000)
    monkeypatch.setattr("orchestrator.speculation.planner._EXPLORING", 1000)
    client = await cluster.serve(model(), "lookup")
    reply = await client.generate(token_ids=PROMPT, max_tokens=30, ignore_eos=True, seed=1)
    await cluster.wait_until_empty()
    tables = cluster.nodes[0].service.tables
    remembered = tables.memory["token"][1 : 1 + tables.shared[0]["remembered"]]
    assert remembered[-34:].tolist() == [*PROMPT[-4:], *reply.token_ids]
