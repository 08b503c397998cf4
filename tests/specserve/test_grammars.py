"""Any constrained output satisfies its constraint, as checked by other libraries than ours."""

import asyncio
import datetime
import json
import pathlib
import random
import re

import httpx
import jsonschema
import pydantic
import pytest
import tokenizers

from specserve.errors import InvalidRequest
from tests.support import random_constraints, tiny
from tests.support.scripted import script

MESSAGES = [{"role": "user", "content": "the"}]
FORMATS = jsonschema.FormatChecker(["date", "uuid", "ipv4", "ipv6"])


def parses_as(kind):
    return lambda text: pydantic.TypeAdapter(kind).validate_python(text) is not None


FORMATS.checks("date-time", ValueError)(parses_as(datetime.datetime))
FORMATS.checks("time", ValueError)(parses_as(datetime.time))
FORMATS.checks("uuid4", ValueError)(parses_as(pydantic.UUID4))


def with_added_tokens(base):
    tokenizer = tiny.with_tokens(base, ["<think>", "<tool_call>", "été"], ["<filename>"])
    tokenizer.normalizer = tokenizers.normalizers.NFC()
    return tokenizer


TOKENIZERS = {
    "byte-level": tiny.byte_level_tokenizer(),
    "sentencepiece": tiny.sentencepiece_tokenizer(),
    "byte-level, added": with_added_tokens(tiny.byte_level_tokenizer()),
    "sentencepiece, added": with_added_tokens(tiny.sentencepiece_tokenizer()),
}


def check(constraint, text):
    if "choices" in constraint:
        assert text in constraint["choices"]
    elif "regex" in constraint:
        assert re.fullmatch(constraint["regex"], text)
        assert re.fullmatch(constraint["regex"], text, re.ASCII)
    else:
        jsonschema.validate(json.loads(text), constraint["json_schema"], format_checker=FORMATS)


@pytest.mark.filterwarnings("ignore:Possible set:FutureWarning")
@pytest.mark.parametrize("name", TOKENIZERS)
async def test_any_constrained_output_satisfies_its_constraint(cluster, model, name):
    folder = model(tokenizer=TOKENIZERS[name], max_position_embeddings=2048)
    client, rng = await cluster.serve(folder, folder), random.Random(name)

    async def attempt(constraint, seed):
        prompt = [[0], [5, 6]][seed % 2]  # after no text, SentencePiece drops a leading space
        options = {"token_ids": prompt, "seed": seed, "temperature": 2, "gamma": seed % 4}
        reply = await client.generate(**constraint, **options)
        assert reply.finish_reason == "stop", (constraint, reply.text)
        check(constraint, reply.text)

    for _ in range(8):
        await asyncio.gather(*(attempt(random_constraints.constraint(rng), s) for s in range(15)))


@pytest.fixture
async def client(cluster, model):
    return await cluster.serve(model(tokenizer=TOKENIZERS["byte-level, added"]), http_port=0)


@pytest.fixture
def allows(cluster, client):
    """Whether a model that is set on a text gets to say it."""

    async def attempt(text, **constraint):
        spelt = tiny.byte_level_tokenizer()
        texts = {t: spelt.decode([t]) for t in range(2, spelt.get_vocab_size())}
        wanted = [*spelt.encode(text).ids, tiny.EOS]

        def logits(tokens):
            said = spelt.decode(tokens[1:])
            fitting = [t for t in texts if text.startswith(said + texts[t])]
            on_track = (
                wanted[len(tokens) - 1 :][:1] if tokens[1:] == wanted[: len(tokens) - 1] else []
            )
            favoured = dict.fromkeys(fitting, 1.0) | dict.fromkeys(on_track, 2.0)
            return dict.fromkeys(texts, 0.0) | {tiny.EOS: 0.5} | favoured

        script(cluster.nodes[0], logits)
        reply = await client.generate(token_ids=[5], temperature=0, max_tokens=60, **constraint)
        return (reply.text, reply.finish_reason) == (text, "stop")

    return attempt


@pytest.mark.parametrize("text", ["<think>", "<tool_call>", "<filename>", "</s>", "a</s>été<s>"])
async def test_a_constraint_may_spell_an_added_token(client, text):
    for constraint in ({"choices": [text]}, {"regex": re.escape(text)}):
        assert (await client.generate("the", **constraint)).text == text
    assert json.loads((await client.generate("the", json_schema={"const": text})).text) == text


async def test_a_stray_letter_does_not_decide_among_choices(cluster, client):
    ids = tiny.byte_level_tokenizer().token_to_id
    liking = {ids("t"): 9.0, ids("x"): 5.0, ids("the"): 1.0}
    script(cluster.nodes[0], lambda _: dict.fromkeys(range(320), 0.0) | liking)
    assert (await client.generate("a", choices=["the", "x"], temperature=0)).text == "x"
    many = [f"x{number}" for number in range(300)]
    assert (await client.generate("a", choices=many, temperature=0)).text in many


async def test_what_a_pattern_allows(allows):
    for anchored in (r"\Aa\Z", "^a$", "^a$|^b$", "(?i)^A$"):
        assert await allows("a", regex=anchored)
    for pattern, good, bad in [
        (r"\d", "7", "٣"),
        (r"[\d_]", "_", "٣"),
        (r"\w", "a", "é"),
        (r"\D", "é", "٣"),
        (r"[\w\W]", "é", "ab"),
        (r"a{,2}", "aa", "aaa"),
        (r"{a}", "{a}", "a"),
        (r"[[a&&b]", "&", "c"),
    ]:
        assert await allows(good, regex=pattern), pattern
        assert not await allows(bad, regex=pattern), pattern
        schema = {"type": "string", "pattern": f"^{pattern}$"}
        assert await allows(f'"{good}"', json_schema=schema), pattern
        assert not await allows(f'"{bad}"', json_schema=schema), pattern


async def test_what_a_schema_allows(allows):
    nested = {"anyOf": [{"$ref": "#"}, {"type": "array", "items": {"$ref": "#"}}]}
    for schema, good, bad in [
        ({"type": "string", "format": "date"}, '"2024-02-29"', '"2023-02-29"'),
        ({"type": "string", "format": "date"}, '"2000-02-29"', '"1900-02-29"'),
        ({"type": "string", "format": "time"}, '"23:59:59Z"', '"23:59:60Z"'),
        ({"properties": {"a": {"const": 1}}}, '{"a":1,"b":2}', r'{"\u0061":2}'),
        ({"type": "object", "propertyNames": {"type": "string"}}, '{"a":1}', "[]"),
        ({"type": "array", "uniqueItems": False, "$schema": "urn:mine"}, "[1,1]", "1"),
        ({"type": "number", "maximum": 1.7976931348623157e308, "minimum": 0}, "1.5", "-1"),
        ({"type": "integer", "maximum": 2**63 - 1}, str(2**62), str(2**63)),
        ({"type": "array", "x-guidance": {"item_separator": ";"}}, "[1,2]", "[1;2]"),
        ({"properties": {"a": {"$ref": "#/$defs/no"}}, "$defs": {"no": False}}, "{}", '{"a":1}'),
        (nested, "[[],[]]", "[1]"),
    ]:
        assert await allows(good, json_schema=schema), schema
        assert not await allows(bad, json_schema=schema), schema


async def test_the_schemas_that_pydantic_writes(client):
    class Job(pydantic.BaseModel, extra="forbid"):
        id: pydantic.UUID4
        path: pathlib.Path = pydantic.Field(json_schema_extra={"maxLength": 5})
        secret: pydantic.SecretStr = pydantic.Field(max_length=5)
        format: datetime.date

    for seed in range(5):
        reply = await client.generate("the", json_schema=Job.model_json_schema(), seed=seed)
        Job.model_validate_json(reply.text)


@pytest.mark.parametrize(
    ("constraint", "message"),
    [
        ({"regex": "a" * 999 + "(?=b)"}, "look-ahead and look-behind, is not supported"),
        ({"json_schema": {"pattern": "(?<!b)"}}, "look-ahead and look-behind, is not supported"),
        ({"regex": r"(a)\1"}, "backreferences are not supported"),
        ({"regex": "a)|(b"}, "closes a group that it never opened"),
        ({"regex": r"[^\s\S]"}, "no token that could go on"),
        ({"json_schema": {"$ref": "#"}}, "allows no value, or only an endless one"),
        ({"json_schema": {"type": "array", "minItems": 1, "items": {"$ref": "#"}}}, "endless"),
        ({"json_schema": {"const": 2**53 + 1}}, "past 2\\^53"),
        ({"json_schema": {"minProperties": 2}}, "minProperties can be at most 1 more"),
        ({"json_schema": {"propertyNames": {"maxLength": 1}}}, "propertyNames"),
        ({"json_schema": {"type": "string", "format": "regex"}}, "Unknown format: regex"),
    ],
)
async def test_what_cannot_be_enforced_is_refused_with_the_reason(client, constraint, message):
    with pytest.raises(InvalidRequest, match=message):
        await client.generate("the", **constraint, max_tokens=20)


async def test_a_text_that_the_tokenizer_cannot_spell_is_an_error(cluster, model):
    client = await cluster.serve(*[model(tokenizer=tiny.t5_tokenizer())] * 2)
    assert (await client.generate("the", choices=["café the"], gamma=3)).text == "café the"
    with pytest.raises(InvalidRequest, match="no token that could go on"):
        await client.generate("the", choices=["the 日本"], gamma=3)


def chain_of(length, reference):
    links = {
        f"{n}": {"$anchor": f"a{n}", "properties": {"a": {"$ref": reference(n + 1)}}}
        for n in range(length)
    }
    return {"$ref": reference(0), "$defs": links | {f"{length}": {"$anchor": f"a{length}"}}}


async def test_a_schema_cannot_overflow_the_stack(client):
    assert await client.generate(
        "the", json_schema=chain_of(495, "#/$defs/{}".format), max_tokens=1
    )
    for schema, message in [
        (chain_of(2000, "#/$defs/{}".format), "over 1000 schemas deep"),
        (chain_of(2000, lambda n: f"#/$defs/{n % 2000}"), "over 1000 schemas deep"),
        (chain_of(2000, "#a{}".format), "over 1000 schemas deep"),
        ({"required": [f"{n}" for n in range(29_000)]}, "over 10000 different keys"),
    ]:
        with pytest.raises(InvalidRequest, match=message):
            await client.generate("the", json_schema=schema)


FLAG = {"type": "boolean"}
PART = {"type": "object", "properties": {"a": FLAG}, "required": ["a"]}
OTHER = {"type": "object", "properties": {"b": FLAG}, "required": ["b"]}
REFERENCE = {"$ref": "#/$defs/part"}
TREE = PART | {"properties": {"a": FLAG, "b": {"anyOf": [{"type": "null"}, {"$ref": "#"}]}}}


def keys(value):
    inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else []
    return {*(value if isinstance(value, dict) else ()), *(key for v in inner for key in keys(v))}


@pytest.mark.parametrize(
    ("schema", "expected"),
    [
        (PART, "a"),
        (TREE, "ab"),
        ({"type": "array", "items": REFERENCE, "maxItems": 2}, "a"),
        ({"allOf": [REFERENCE, OTHER]}, "ab"),
        (REFERENCE | OTHER, "ab"),
        (OTHER | {"anyOf": [REFERENCE, {"properties": {"c": FLAG}}]}, "abc"),
        (OTHER | {"properties": {"b": REFERENCE, "properties": {"const": {"x": 1}}}}, None),
    ],
)
async def test_strict_allows_only_the_named_keys(cluster, client, schema, expected):
    schema = schema | {"$defs": {"part": PART}}
    form = {"type": "json_schema", "json_schema": {"name": "x", "strict": True, "schema": schema}}
    reply = await (await cluster.openai()).chat.completions.create(
        model="", messages=MESSAGES, response_format=form, n=24, seed=0, max_tokens=400
    )
    values = [json.loads(choice.message.content) for choice in reply.choices]
    for value in values:
        jsonschema.validate(value, schema)
    assert keys(values) == set(expected or ["a", "b", "properties", "x"])


async def test_no_schema_however_odd_is_a_server_error(cluster, client):
    rng, statuses = random.Random(0), set()
    keywords = (
        "type properties required allOf anyOf oneOf items prefixItems minItems $ref $defs enum"
    )
    keywords += " const pattern patternProperties propertyNames additionalProperties format maximum"
    leaves = [None, True, False, 2, -1e300, "#", "#/allOf/0", "object", "array", "date", "[", "{1"]

    def value(depth):
        if depth and rng.random() < 0.5:
            return {name: value(depth - 1) for name in rng.sample(keywords.split(), 2)}
        return [value(depth - 1)] if depth and rng.random() < 0.4 else rng.choice(leaves)

    def chain(width):
        links = [
            {"allOf": [{"$ref": f"#/anyOf/{n + 1}"}] * width, "required": [f"k{n}"]}
            for n in range(600)
        ]
        return {"anyOf": [*links[: 600 // width**4], {}]}

    schemas = [chain(1), chain(2), {"pattern": "{" + "1" * 10**5}]
    schemas += [{name: value(3) for name in rng.sample(keywords.split(), 2)} for _ in range(500)]
    async with httpx.AsyncClient(base_url=cluster.front.http.url) as http:
        for schema in schemas:
            form = {"type": "json_schema", "json_schema": {"strict": True, "schema": schema}}
            body = {"prompt": "the", "max_tokens": 2, "response_format": form}
            statuses.add((await http.post("/v1/completions", json=body)).status_code)
            assert statuses <= {200, 400}, schema
    assert statuses == {200, 400}
    for depth in range(900, 1000):  # about as deep as Python can parse
        with pytest.raises(InvalidRequest):
            await client.generate("the", json_schema='{"items":' * depth + "{}" + "}" * depth)
