"""Windows and recurrent states: what a session holds, and what the next one can go on from."""

import asyncio
import random

import pytest
import torch

from specserve.engine.cache import sizing
from tests.support import tiny
from tests.support.engine import Sequence, compute, open_runner, prefill

TOKENS = random.Random(0).choices(range(2, 320), k=480)
FAMILIES = ["mixtral", "gemma4", "qwen3_5"]
GREEDY = {"temperature": 0, "ignore_eos": True}


def test_a_window_holds_only_the_pages_that_it_can_see(model, ops):
    runner = open_runner(model("gemma4"), ops)
    (windows,), sequence = runner.cache.recent, Sequence(runner)
    for end in range(40, 481, 40):
        sequence.extend(TOKENS[end - 40 : end])
        compute(runner, sequence)
        assert windows.pool.used <= 2
    assert runner.pool.used == -(-480 // ops.page_size)
    sequence.release()
    assert windows.pool.used == 0


def test_windows_let_a_cache_hold_a_longer_context(model, ops):
    lengths = [
        open_runner(model("gpt_oss", max_position_embeddings=10**5, sliding_window=window), ops)
        for window in (9, 10**5)
    ]
    assert lengths[0].context_length > 1.8 * lengths[1].context_length


def test_a_cache_smaller_than_a_window_holds_a_shorter_context(model, ops):
    folder = model("mixtral", max_position_embeddings=10**5, sliding_window=4096)
    assert 1500 < open_runner(folder, ops, cache_bytes=2**20).context_length < 2048


@pytest.mark.parametrize("family", FAMILIES)
def test_a_rollback_past_what_is_held_starts_again(model, ops, family):
    runner = open_runner(model(family), ops)
    sequence = Sequence(runner)
    sequence.extend(TOKENS[:300])
    compute(runner, sequence)
    sequence.extend([7], keep=100)
    assert sequence.pending == 101
    expected = prefill(runner, sequence.tokens)[-1]
    torch.testing.assert_close(compute(runner, sequence)[-1], expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("family", FAMILIES)
async def test_the_next_turn_comes_from_the_prefix_cache(cluster, model, family):
    client = await cluster.serve(model(family), "lookup")
    size = cluster.nodes[-1].service.engine.ops.page_size

    async def turn(prompt, known):
        reply = await client.generate(token_ids=prompt, max_tokens=70, **GREEDY)
        assert reply.token_ids == tiny.reference_greedy(model(family), prompt, 70)
        assert known - size - 9 <= reply.usage.cached_tokens <= known
        return list(reply.token_ids)

    answer = await turn(TOKENS[:200], 0)
    await turn(TOKENS[:200] + answer + TOKENS[:30], 270)
    await turn(TOKENS[:196] + TOKENS[:30], 196)  # a template has left out the thinking
    await client.generate(token_ids=TOKENS[:100] + TOKENS[:60], max_tokens=1)
    await turn(
        TOKENS[:100] + TOKENS[5:65], 100
    )  # a system prompt, once two texts have parted there
    await cluster.wait_until_empty()


@pytest.mark.parametrize("family", FAMILIES)
async def test_a_crowd_takes_turns_in_a_small_cache(cluster, model, family, monkeypatch):
    plan, releases = sizing.plan, []

    def small(model, ops, cache_bytes):
        sizes, room = plan(model, ops, cache_bytes), ops.max_rows // ops.page_size
        windows = sizes.window and room + 400 // ops.page_size
        return sizes._replace(
            pages=448 // ops.page_size, window_pages=windows, states=min(sizes.states, 3)
        )

    monkeypatch.setattr(sizing, "plan", small)
    client = await cluster.serve(model(family), model(family, noise=0.08))
    cache = cluster.nodes[-1].service.engine.runner.cache
    release = cache.release
    cache.release = lambda slot: (releases.append(cache._computed[slot]), release(slot))
    prompts = [TOKENS[:40] + TOKENS[at : at + 30] for at in range(0, 180, 30)]
    replies = await asyncio.gather(
        *(client.generate(token_ids=p, max_tokens=140, gamma=3, **GREEDY) for p in prompts)
    )
    assert max(releases) > 70, "nothing was preempted"
    for prompt, reply in zip(prompts, replies, strict=True):
        assert reply.token_ids == tiny.reference_greedy(model(family), prompt, 140)
    await cluster.wait_until_empty()
    assert not any(tier.pool.used for tier in cache.recent)
