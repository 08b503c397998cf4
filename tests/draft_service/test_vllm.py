"""The proposer for vLLM, called as vLLM's model runner calls it."""

import asyncio
import itertools
import time
from types import SimpleNamespace

import numpy as np
import pytest
from specserve_vllm import RemoteDraft

from specserve.rpc.security import Access
from specserve.rpc.server import Listening
from tests.support import tiny
from tests.support.cluster import until

CONFIG = SimpleNamespace(
    speculative_config=SimpleNamespace(num_speculative_tokens=4),
    model_config=SimpleNamespace(max_model_len=64, get_vocab_size=lambda: 320),
)
LOOPS = [[5, 6, 7, 8] * 5, [20, 21, 22] * 7]


async def step(proposer, *texts):
    """A text of None is a row in prefill."""
    tokens, lengths = np.full((8, 64), 319, np.int32), np.zeros(8, np.int32)
    for row, text in enumerate(text or [9] for text in texts):
        tokens[row, : len(text)], lengths[row] = text, len(text)
    sampled = [text[-1:] if text else [] for text in texts]
    return await asyncio.to_thread(proposer.propose, sampled, lengths, tokens, slot_mappings=None)


async def connected(proposer):
    for _ in range(400):
        if any(await step(proposer, LOOPS[0])):
            return proposer
        await asyncio.sleep(0.05)
    raise AssertionError("it never connected")


@pytest.fixture
async def draft(cluster, monkeypatch):
    node = await cluster.draft("lookup", Listening(access=Access(["secret"])))
    monkeypatch.setenv("SPECSERVE_DRAFT_ADDRESS", node.address)
    monkeypatch.setenv("SPECSERVE_SERVICE_TOKEN", "secret")
    return node


async def test_requests_are_followed_from_row_to_row(draft):
    proposer, sent = await connected(RemoteDraft(CONFIG)), []
    check = draft.service.check
    draft.service.check = lambda request: (sent.append(request.batch.counts[:]), check(request))
    first, second = LOOPS
    assert await step(proposer, first, None, second) == [[5, 6, 7, 8], [], [20, 21, 22, 20]]
    assert await step(proposer, [*second, 20], [*first, 5, 6]) == [[21, 22, 20, 21], [7, 8, 5, 6]]
    assert sent == [[0, 21], [1, 2]]
    assert await step(proposer, (first * 4)[:61]) == [[6, 7]], "the context ends"
    assert draft.service.session_count == 1
    for _ in range(2):  # one that is refused is not sent again
        assert await step(proposer, [999, *first], second) == [[], [20, 21, 22, 20]]
    assert sent[-2:] == [[21, 21], [0]]


async def test_a_model_drafts_its_greedy_text(cluster, model, monkeypatch):
    node = await cluster.draft(model(), quantization="int8")
    monkeypatch.setenv("SPECSERVE_DRAFT_ADDRESS", node.address)
    monkeypatch.setattr("specserve_vllm._ROW_PRICE", 0)
    proposer = await connected(RemoteDraft(CONFIG))
    text = [5, 90, 7, *tiny.reference_greedy(model(), [5, 90, 7], 21)]
    chains = [(await step(proposer, text[:end]))[0] for end in range(3, 23)]
    assert sum(chain[:1] == [token] for chain, token in zip(chains, text[3:], strict=False)) >= 12


async def test_it_guesses_nothing_while_the_draft_is_down(draft, cluster, caplog, monkeypatch):
    proposer = await connected(RemoteDraft(CONFIG))
    await draft.server.stop(grace=0)
    for _ in range(3):
        assert await step(proposer, *LOOPS) == [[], []]
    assert "decoding plainly" in caplog.text
    again = await cluster.draft("lookup", Listening(port=draft.server.port))
    await connected(proposer)

    monkeypatch.setattr("specserve_vllm._WAIT_SECONDS", 0.1)
    with again.service.proposer.turn.lock:  # it hangs
        calls, ask = itertools.count(), type(proposer._connection).ask
        monkeypatch.setattr("specserve_vllm._Connection.ask", lambda *a: (next(calls), ask(*a))[1])
        deadline = time.monotonic() + 1
        while time.monotonic() < deadline:
            assert await step(proposer, *LOOPS) == [[], []]
        assert next(calls) == 1, "only one step may wait for it"
    await connected(proposer)
    await until(lambda: again.service.session_count == 1)
