"""Constraints, with speculation on."""

import asyncio
import json
import re

import jsonschema
import pytest

from specserve.errors import InvalidRequest
from specserve.protocol.decoding import RULES
from tests.support import tiny

SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 6},
        "count": {"type": "integer", "minimum": -3, "maximum": 120},
        "items": {"type": "array", "items": {"enum": [True, None, "é"]}, "maxItems": 3},
    },
    "required": ["name", "count"],
    "additionalProperties": False,
}


@pytest.fixture
async def client(cluster, model):
    return await cluster.serve(model(), model(noise=0.1))


@pytest.mark.parametrize("rule", RULES)
async def test_a_hundred_samples_all_fit_the_schema(client, rule):
    requests = ({"seed": seed, "gamma": [None, 4][seed % 2]} for seed in range(100))
    responses = await asyncio.gather(
        *(client.generate("the", json_schema=SCHEMA, rule=rule, **r) for r in requests)
    )
    for response in responses:
        assert response.finish_reason == "stop"
        jsonschema.validate(json.loads(response.text), SCHEMA)
    assert len({response.text for response in responses}) > 90
    # A draft that ignored the grammar would hardly ever be right.
    assert sum(r.mean_acceptance_length for r in responses[1::2]) / 50 > 3


async def test_a_seed_fixes_the_text_through_rollbacks_and_a_move(cluster, model):
    targets = [await cluster.target(model()) for _ in range(2)]
    client = await cluster.orchestrator(
        targets, [await cluster.draft("lookup"), await cluster.draft(model("gpt2"))]
    )
    request = {"prompt": "the", "regex": "(ab|ac|[0-9]日){100}", "seed": 2}
    expected = await client.generate(**request, gamma=0)
    assert re.fullmatch(request["regex"], expected.text)
    for gamma in (None, 2, 7):
        assert (await client.generate(**request, gamma=gamma)).text == expected.text

    await cluster.wait_until_empty()
    stream = client.stream(**request, gamma=3)
    text = (await anext(stream)).text
    await next(target.server for target in targets if target.service.session_count).stop(grace=0)
    assert text + "".join([part.text async for part in stream]) == expected.text
    assert (
        cluster.front.server.registry.get_sample_value(
            "specserve_failovers_total", {"service": "target"}
        )
        == 1
    )


async def test_choices_are_taken_literally(client):
    choices = ["a.c", 'say "hi"\n', "[x]|\\", "🙂", "a", ""]
    texts = {
        (await client.generate("the", choices=choices, seed=s, temperature=5)).text
        for s in range(80)
    }
    assert texts == set(choices)


async def test_white_space_cannot_go_on_for_ever(client):
    blanks = {
        token: 50 for text in " \n\t" for token in tiny.byte_level_tokenizer().encode(text).ids
    }
    response = await client.generate(
        "the", json_schema={"const": {"a": 1}}, logit_bias=blanks, temperature=0
    )
    assert (response.finish_reason, json.loads(response.text)) == ("stop", {"a": 1})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"regex": "("}, "constraint: "),
        ({"json_schema": "{"}, "json_schema is not a JSON object"),
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        (
            {
                "json_schema": {
                    "type": "array",
                    "uniqueItems": True,
                    "x-guidance": {"lenient": True},
                }
            },
            "uniqueItems",
        ),
        ({"json_schema": {"$ref": "http://127.0.0.1:9/schema"}}, "constraint: "),
        ({"json_schema": '{"items":' * 5000 + "{}" + "}" * 5000}, "constraint"),
        ({"regex": "a" * 300_000}, "the limit is 262144"),
        ({"choices": []}, "choices is empty"),
        ({"regex": "a", "min_tokens": 5}, "min_tokens cannot be combined"),
        ({"regex": "a", "ignore_eos": True}, "ignore_eos cannot be combined"),
        ({"regex": "a", "choices": ["a"]}, "only one of"),
    ],
)
async def test_a_constraint_that_cannot_be_enforced_is_refused(client, options, message):
    with pytest.raises(InvalidRequest, match=message):
        await client.generate("the", **options)
