"""A body with any part replaced is served or refused, and is never the server's own error."""

import copy
import json
import random

import httpx
import pytest

from specserve.grammar.subschemas import flatten
from tests.orchestrator.test_tools import NESTED
from tests.support.talking import FAMILIES, Talker

USER, SCHEMA = {"role": "user", "content": [{"type": "text", "text": "a"}]}, NESTED["parameters"]
CALL = {"name": "nested", "arguments": '{"a": 1}'}
USE = {"type": "tool_use", "id": "1", "name": "nested", "input": {"a": 1}}
BODIES = {
    "/v1/chat/completions": {
        "messages": [
            USER,
            {
                "role": "assistant",
                "tool_calls": [{"id": "1", "type": "function", "function": CALL}],
            },
            {"role": "tool", "tool_call_id": "1", "content": "b"},
        ],
        "tools": [{"type": "function", "function": NESTED | {"strict": False}}],
        "tool_choice": {"type": "function", "function": {"name": "nested"}},
        "prediction": {"type": "content", "content": "abc"},
        "truncate_prompt_tokens": 50,
        "prompt_logprobs": 1,
        "priority": 1,
    },
    "/v1/responses": {
        "input": [
            {"role": "user", "content": [{"type": "input_text", "text": "a"}]},
            {"type": "function_call", "call_id": "1", **CALL},
            {"type": "function_call_output", "call_id": "1", "output": "b"},
        ],
        "tools": [NESTED],
        "text": {"format": {"type": "json_schema", "schema": {"type": "object"}}},
        "reasoning": {"effort": "low"},
        "stream": True,
    },
    "/v1/messages": {
        "messages": [
            USER,
            {"role": "assistant", "content": [USE]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1"}]},
        ],
        "tools": [{"name": "nested", "input_schema": SCHEMA}],
        "tool_choice": {"type": "any"},
        "stop_sequences": ["x"],
    },
    "/v1/completions": {"prompt": [5, 6], "echo": True, "logprobs": 1, "grammar": 'root ::= "a"'},
    "/tokenize": {"prompt": "a", "add_special_tokens": False},
}
ODD = [None, True, 0, -1, 2**70, 0.5, 1e300, "", "#", "\0(", "\ud800", [], [[]], [{}], {}, {"": []}]


@pytest.mark.parametrize("name", ["hermes", "qwen-xml", "gemma4"])
async def test_no_odd_body_is_a_server_error(cluster, model, name):
    await Talker(FAMILIES[name]).start(cluster, model)
    rng, statuses = random.Random(name), set()
    async with httpx.AsyncClient(base_url=cluster.front.http.url) as http:
        for path in [*BODIES] * 60:
            body = copy.deepcopy(BODIES[path]) | {"max_tokens": 3}
            holders = [value for value in flatten(body) if isinstance(value, list | dict)]
            holder, key = rng.choice(
                [(h, key) for h in holders for key in (h if isinstance(h, dict) else range(len(h)))]
            )
            holder[key] = rng.choice(ODD) if key != "max_tokens" else 0
            reply = await http.post(path, content=json.dumps(body))
            assert reply.status_code in (200, 400) and "server_error" not in reply.text, (
                path,
                key,
                holder,
            )
            statuses.add(reply.status_code)
    assert statuses == {200, 400}
