"""Against release 0.3.0 itself: its text, its client, and a fleet that is half upgraded."""

import asyncio
import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import processes
from tests.support.cluster import until

RELEASE = "aa425f2"
REQUESTS = [
    {"token_ids": [5, 6, 7, 8] * (3 + 20 * seed), "max_tokens": 40, "seed": seed} | options
    for seed, options in enumerate(
        [
            {"ignore_eos": True, "temperature": 0},
            {"ignore_eos": True, "temperature": 0.8, "top_p": 0.9, "top_k": 40, "logprobs": 2},
            {"repetition_penalty": 1.3, "presence_penalty": 0.4, "frequency_penalty": -0.3},
            {"min_tokens": 30, "min_p": 0.05, "logit_bias": {1: 4, 9: 2}},
            {"regex": "[a-m ]{30}"},
        ]
    )
]
OLD_CLIENT = f"""
import json, sys
from specserve.client import Client
with Client(sys.argv[1]) as client:
    replies = [client.generate(**request, gamma=3) for request in {REQUESTS!r}]
print(json.dumps([[list(reply.token_ids), reply.num_draft_tokens] for reply in replies]))
"""


@pytest.fixture
def release(tmp_path):
    archive = subprocess.run(
        ["git", "archive", RELEASE], cwd=Path(__file__).parents[2], capture_output=True
    )
    if archive.returncode:
        pytest.skip("needs the repository's history")
    subprocess.run(["tar", "-x", "-C", tmp_path], input=archive.stdout, check=True)
    return tmp_path


@pytest.mark.long
async def test_old_and_new_services_give_the_same_text_in_any_mix(cluster, model, release):
    running = cluster.enter_context(processes.Processes())

    def start_old(*arguments):
        port = processes.free_port()
        running.start(*arguments, "--port", port, "--log-level", "error", cwd=release)
        return f"127.0.0.1:{port}"

    async def by_old_client(address):
        await asyncio.to_thread(processes.wait_for_replicas, address, targets=1, drafts=1)
        command = [sys.executable, "-c", OLD_CLIENT, address]
        replies = json.loads(await asyncio.to_thread(subprocess.check_output, command, cwd=release))
        assert all(drafted for _, drafted in replies)
        return [tokens for tokens, _ in replies]

    old_target, old_draft = (
        start_old("target", "--model", model(), "--threads", 1),
        start_old("draft", "--model", "lookup"),
    )
    target, draft = await cluster.target(model()), await cluster.draft(model(noise=0.1))
    fleets = [(old_target, old_draft), (target.address, draft.address), (old_target, draft.address)]
    old = [
        start_old("orchestrator", "--targets", t, "--drafts", d, "--http-port", 0)
        for t, d in fleets
    ]
    expected, *mixed = [await by_old_client(address) for address in old]
    assert mixed == [expected] * 2

    for targets, drafts in [([target], [draft]), ([old_target], [draft]), ([target], [old_draft])]:
        client = await cluster.orchestrator(targets, drafts)
        assert await by_old_client(cluster.front.server.address) == expected
        replies = await asyncio.gather(*(client.generate(**request) for request in REQUESTS * 4))
        assert [reply.token_ids for reply in replies] == expected * 4
        assert cluster.metric("failovers_total", service="target") == 0
        scored = await client.generate(**REQUESTS[0], prompt_logprobs=1)
        assert scored.token_ids == expected[0]
        assert len(scored.prompt_logprobs) == scored.usage.prompt_tokens
    await until(lambda: not target.service.session_count)
