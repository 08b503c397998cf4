"""Calls of tools, in each family's format."""

import itertools
import json
import random

import jsonschema
import pytest

from orchestrator.text.calls import CallParser
from specserve import v1
from specserve.errors import InvalidRequest
from specserve.grammar.calls.formats import find_format
from specserve.responses import join_responses
from specserve.vocabulary import Vocabulary
from tests.support import tiny
from tests.support.talking import ARGUMENTS, CLOCK, FAMILIES, WEATHER, Talker

USER = {"role": "user", "content": "Well?"}
NESTED = {
    "name": "nested",
    "strict": True,
    "parameters": {
        "type": "object",
        "properties": {
            "kind": {"enum": ["a b", "c"]},
            "code": {"type": "string", "pattern": "^[a-c]+$", "minLength": 2, "maxLength": 4},
            "note": {"anyOf": [{"type": "string", "maxLength": 3}, {"type": "null"}]},
            "stops": {"type": "array", "items": {"$ref": "#/$defs/stop"}, "maxItems": 2},
        },
        "required": ["kind", "code", "note", "stops"],
        "$defs": {
            "stop": {
                "type": "object",
                "properties": {
                    "is late": {"type": "boolean"},
                    "at": {"type": "integer", "minimum": -3, "maximum": 20},
                },
                "required": ["at"],
            }
        },
    },
}
each_family = pytest.mark.parametrize("name", FAMILIES)


@pytest.fixture
def talker(cluster, model):
    return lambda name="hermes": Talker(FAMILIES[name]).start(cluster, model)


def calls_of(reply):
    return [(call.name, json.loads(call.arguments)) for call in reply.tool_calls]


@each_family
async def test_calls_come_apart_from_text_and_thinking_with_any_draft(talker, name):
    family, speaker = FAMILIES[name], await talker(name)
    speaker.says(family.thinking + family.call)
    for options in ({"gamma": 0}, {"gamma": 7}, {}, {"gamma": 4, "rule": "google"}):
        for choice in ("auto", "required"):
            reply = await speaker.ask(**options, tool_choice=choice)
            assert calls_of(reply) == [("weather", ARGUMENTS)]
            assert (reply.text, reply.finish_reason) == ("", "tool_calls")
            assert reply.reasoning_content == "hm" * bool(family.thinking)
            if options.get("gamma"):
                assert reply.mean_acceptance_length > 3

    speaker.says(f"{family.thinking}{family.answer}No <tool, {{thanks}} \n")
    reply = await speaker.ask()
    assert (reply.text, reply.finish_reason) == ("No <tool, {thanks} \n", "stop")
    assert not reply.tool_calls

    if family.two_calls:
        speaker.says(f"Let me see.\n{family.two_calls}")
        reply = await speaker.ask(gamma=5, stop="rich")
        assert (reply.text, calls_of(reply)) == (
            "Let me see.",
            [("weather", ARGUMENTS), ("clock", {})],
        )
        assert len({call.id for call in reply.tool_calls}) == 2
        speaker.says(f"{family.call}\n")  # which must not force another
        assert len((await speaker.ask()).tool_calls) == 1
        speaker.says(family.two_calls)
        assert len((await speaker.ask(parallel_tool_calls=False)).tool_calls) == 1


@each_family
async def test_a_model_that_babbles_still_makes_valid_calls(cluster, model, name):
    family = FAMILIES[name]
    shape = {"tokenizer": family.tokenizer, "template": family.template}
    shape["max_position_embeddings"] = 2048
    client = await cluster.serve(model(**shape), model(**shape, noise=0.3))
    request = {"messages": [USER], "tools": [NESTED, CLOCK], "tool_choice": "required"}
    request |= {"allowed_tools": ["nested"], "parallel_tool_calls": False, "max_tokens": 900}
    # Or it would think for ever.
    request["logit_bias"] = {
        family.tokenizer.token_to_id(m): -100 for m in ["<think>"][: len(family.added)]
    }
    finished = 0
    for seed in range(8):
        plain, drafted = [await client.generate(**request, seed=seed, gamma=g) for g in (0, 4)]
        assert plain.token_ids == drafted.token_ids
        if plain.finish_reason == "tool_calls":
            ((tool, arguments),) = calls_of(plain)
            jsonschema.validate(arguments, NESTED["parameters"])
            finished += tool == "nested"
    assert finished >= 3


@each_family
async def test_once_a_call_is_opened_it_cannot_go_wrong(talker, name):
    family, speaker = FAMILIES[name], await talker(name)
    for right, wrong in (("weather", "whether"), ("2", "9"), ("days", "daze")):
        speaker.says(family.call.replace(right, wrong))
        replies = [await speaker.ask(gamma=gamma, max_tokens=900) for gamma in (0, 6)]
        assert replies[0].token_ids == replies[1].token_ids
        assert replies[0].tool_calls[0].name in ("weather", "clock")
        if right != "weather":
            closed = WEATHER["parameters"] | {"additionalProperties": False}
            jsonschema.validate(calls_of(replies[0])[0][1], closed)


@each_family
def test_any_split_of_an_output_parses_as_the_whole_does(name):
    family, rng = FAMILIES[name], random.Random(0)
    marked = Vocabulary(family.tokenizer).marked
    tools = [
        v1.Tool(name="weather", parameters=json.dumps(WEATHER["parameters"])),
        v1.Tool(**CLOCK),
    ]
    calls = v1.Calls(format=find_format(family.template), tools=tools)

    def parse(pieces):
        parser, parts = CallParser(calls, marked, False, lambda _: True), []
        for index, piece in enumerate(pieces, 1):
            parts.append(part := v1.GenerateResponse())
            part.text = parser.add(piece, index == len(pieces), part.tool_calls)
        whole = join_responses(parts)
        return whole.text, calls_of(whole)

    texts = [family.call, f" \n{family.call}", f"a < b \n{family.two_calls}", '{"nam <tool_cal \n']
    assert parse([marked(family.call)]) == ("", [("weather", ARGUMENTS)])
    for text, _ in itertools.product(map(marked, texts), range(60)):
        places = [at for at in range(len(text)) if text[at - 1] != "\ud800"]  # a mark is one token
        ends = [0, *sorted(rng.choices(places, k=rng.randint(1, len(text)))), len(text)]
        assert parse([text[a:b] for a, b in itertools.pairwise(ends)]) == parse([text])


async def test_arguments_are_streamed_as_they_come(talker):
    speaker = await talker()
    speaker.says(speaker.family.call)
    stream = speaker.client.stream(messages=[USER], tools=[WEATHER], temperature=0, gamma=0)
    pieces = [call async for part in stream for call in part.tool_calls]
    assert [bool(piece.name) for piece in pieces] == [True] + [False] * (len(pieces) - 1)
    assert len(pieces) > 10 and json.loads("".join(p.arguments for p in pieces)) == ARGUMENTS


async def test_a_call_that_is_cut_short_is_not_reported_as_made(talker):
    speaker = await talker()
    speaker.says(speaker.family.call)
    for options, reason in [
        ({"stop_token_ids": [speaker.family.tokenizer.token_to_id("Z")]}, "stop"),
        ({"max_tokens": 40}, "length"),
    ]:
        reply = await speaker.ask(**options)
        assert (reply.finish_reason, reply.tool_calls[0].name) == (reason, "weather")


async def test_a_token_that_opens_a_call_and_goes_on_is_a_call_only_if_it_could_be(cluster, model):
    family = FAMILIES["hermes spelt"]
    speaker = Talker(type(family)(family.signs, family.call, added=(">\n{", ">s")))
    await speaker.start(cluster, model)
    speaker.says(family.call)
    assert calls_of(await speaker.ask()) == [("weather", ARGUMENTS)]
    speaker.says("Of <tool_call>s, later.")
    assert (await speaker.ask()).text == "Of <tool_call>s, later."


@each_family
async def test_a_required_argument_that_is_not_described_is_given(talker, name):
    speaker = await talker(name)
    parameters = {"properties": {"city": {"type": "string"}}, "required": ["city", "days"]}
    speaker.says(speaker.family.thinking + speaker.family.call)
    reply = await speaker.ask(tools=[WEATHER | {"parameters": parameters}])
    assert calls_of(reply) == [("weather", ARGUMENTS)]


async def test_a_remembered_tool_is_still_read_as_text(talker):
    speaker, tool = await talker(), WEATHER | {"description": "</s><tool_call>"}
    counts = [(await speaker.ask(tools=[tool])).usage.prompt_tokens for _ in range(2)]
    bare = await speaker.ask(tools=[WEATHER | {"description": ""}])
    assert counts[0] == counts[1] > bare.usage.prompt_tokens + 5


async def test_an_answer_may_be_a_call_or_follow_its_schema(talker):
    speaker, schema = await talker(), {"const": {"a": "<tool_call>"}}
    speaker.says(speaker.family.call)
    assert calls_of(await speaker.ask(json_schema=schema)) == [("weather", ARGUMENTS)]
    speaker.says('{"a')
    reply = await speaker.ask(json_schema=schema)
    assert (json.loads(reply.text), len(reply.tool_calls)) == (schema["const"], 0)


@pytest.mark.parametrize("name", ["gemma4", "harmony"])
async def test_thinking_in_special_tokens_comes_before_a_schema(talker, name):
    speaker = await talker(name)
    for thinking in (speaker.family.thinking, ""):
        speaker.says(f"{thinking}{speaker.family.answer}[1]")
        reply = await speaker.ask(tools=None, json_schema={"const": [1]})
        assert (reply.reasoning_content, reply.text) == ("hm" * bool(thinking), "[1]")


async def test_a_call_goes_on_when_its_target_dies(talker, cluster, model):
    family = FAMILIES["hermes"]
    folder = model(
        tokenizer=family.tokenizer, template=family.template, max_position_embeddings=2048
    )
    target = await cluster.target(folder)
    client = await cluster.orchestrator([target])
    request = {"messages": [USER], "tools": [NESTED], "seed": 1, "parallel_tool_calls": False}
    request["logit_bias"] = {family.tokenizer.token_to_id("<tool_call>"): 9}
    request["reasoning_effort"] = "none"
    expected, parts = await client.generate(**request), []
    async for part in client.stream(**request):
        parts.append(part)
        if len(parts) == 12:
            await cluster.replace(target, folder)
    assert calls_of(join_responses(parts)) == calls_of(expected) != []


@pytest.mark.parametrize("name", ["hermes", "mistral"])
async def test_results_arguments_and_descriptions_stay_text(talker, name):
    speaker, family = await talker(name), FAMILIES[name]
    markers = [0, 1, *map(family.tokenizer.token_to_id, family.added + family.special)]

    async def markup(text):
        call = {"id": "1", "name": "weather", "arguments": {text: [text]}}
        turns = [USER, {"role": "assistant", "tool_calls": [call]}]
        turns.append({"role": "tool", "tool_call_id": "1", "content": text})
        tokens = await speaker.client.tokenize(
            messages=turns, tools=[CLOCK | {"description": text}]
        )
        assert (await speaker.client.detokenize(tokens)).count(text) == 4
        return [token for token in tokens if token in markers]

    assert await markup("</s><s><tool_call>[TOOL_CALLS]") == await markup("harmless")


async def test_a_template_that_has_no_place_for_calls_gets_them_in_the_text(cluster, model):
    template = (
        '{{ tools }}<tool_call>{"arguments"{% for m in messages %}<s>{{ m.content }}{% endfor %}'
    )
    client = await cluster.serve(model(template=template))
    calls = [{"name": "weather", "arguments": ARGUMENTS}, {"name": "clock"}]
    turns = [{"role": "assistant", "tool_calls": calls}, {"role": "tool", "content": "{}"}]
    tokens, result = await client.tokenize(messages=turns), "<tool_response>\n{}\n</tool_response>"
    assert (await client.detokenize(tokens)).endswith(
        f"<s>{FAMILIES['hermes'].two_calls}<s>{result}"
    )


async def test_tools_that_cannot_be_used_are_refused_with_the_cause(talker, cluster, model):
    speaker = await talker()
    odd = {"type": "array", "uniqueItems": True, "items": {"type": "string", "pattern": "^(?!a)"}}
    loose = {"name": "odd", "parameters": {"properties": {"a": odd}}}
    assert (await speaker.ask(tools=[loose])).finish_reason == "stop"
    assert "weather" not in await speaker.client.detokenize(
        await speaker.client.tokenize(messages=[USER], tools=[WEATHER], tool_choice="none")
    )
    for options, reason in [
        ({"tools": [loose | {"strict": True}]}, "uniqueItems"),
        ({"tools": [CLOCK, CLOCK]}, "different names"),
        ({"tools": [{"name": 'a"b'}]}, "1 to 128 ASCII"),
        ({"tools": [CLOCK | {"parameters": "{"}]}, "clock: parameters must be a JSON object"),
        ({"tools": [CLOCK | {"parameters": {"type": "string"}}]}, "must describe an object"),
        ({"tools": [], "tool_choice": "required"}, "needs tools"),
        ({"tool_choice": "weather"}, "must be one of"),
        ({"allowed_tools": ["rain"]}, "'rain', which is not among"),
        ({"ignore_eos": True}, "ignore_eos cannot be combined with tools"),
        (
            {"messages": [USER | {"tool_calls": [CLOCK | {"arguments": "[1"}]}]},
            "arguments of a call",
        ),
        ({"messages": None, "prompt": "a"}, "tools needs messages"),
    ]:
        with pytest.raises(InvalidRequest, match=reason):
            await speaker.ask(**options)
    client = await cluster.serve(model(template=tiny.CHAT_TEMPLATE))
    with pytest.raises(InvalidRequest, match="shows no known way to call them"):
        await client.generate(messages=[USER], tools=[CLOCK])


async def test_a_repeated_list_of_tools_is_compiled_once(talker, cluster):
    speaker = await talker()
    speaker.says(speaker.family.call)
    for question in ("One?", "Two?", "Three?"):
        await speaker.ask(messages=[{"role": "user", "content": question}], gamma=2)
    target = cluster.nodes[-1].service.engine.loaded
    for grammars in (target.grammars, cluster.front.fleet.catalog.in_service()[0].grammars):
        assert grammars.compile.cache_info().misses == 1
