"""The HTTP front, through the real `openai` package."""

import asyncio
import json
import random

import httpx
import openai
import pydantic
import pytest

from specserve.rpc.security import Access
from specserve.rpc.server import Listening
from tests.support import tiny
from tests.support.cluster import until

MESSAGES = [{"role": "user", "content": "the quick fox"}]
NO_KEYS = {
    str(id): -100 for token, id in tiny.byte_level_tokenizer().get_vocab().items() if '"' in token
}
LONG = {"ignore_eos": True, "return_token_ids": True}


@pytest.fixture
async def client(cluster, model):
    long = {"max_position_embeddings": 100_000}
    return await cluster.serve(
        model(**long), model(noise=0.05, **long), http_port=0, max_requests=8
    )


@pytest.fixture
async def api(cluster, client):
    return await cluster.openai()


@pytest.fixture
async def http(cluster, client):
    return await cluster.enter_async_context(httpx.AsyncClient(base_url=cluster.front.http.url))


async def test_chat_equals_grpc_whole_and_streamed(api, client):
    shared = {"temperature": 0.7, "top_p": 0.9, "seed": -5, "logit_bias": {"40": 2}, "stop": None}
    extra = {"top_k": 30, "min_p": 0.01, "rule": "deepmind", "gamma": 2, "ignore_eos": True}
    expected = await client.generate(
        messages=MESSAGES, max_tokens=20, **shared | extra | {"logit_bias": {40: 2}}
    )
    parts = [{"role": "user", "content": [{"type": "text", "text": "the quick fox"}]}]
    request = {"model": "any", "messages": parts, "max_completion_tokens": 20, **shared}
    request["extra_body"] = extra | LONG

    whole = await api.chat.completions.create(**request)
    (choice,) = whole.choices
    assert (choice.message.role, choice.message.content) == ("assistant", expected.text)
    assert (choice.token_ids, choice.finish_reason, choice.seed) == (
        expected.token_ids,
        "length",
        2**64 - 5,
    )
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (
        expected.usage.prompt_tokens,
        20,
    )

    stream = await api.chat.completions.create(
        **request, stream=True, stream_options={"include_usage": True}
    )
    *chunks, last = [chunk async for chunk in stream]
    assert chunks[0].choices[0].delta.role == "assistant"
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == expected.text
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + [
        "length"
    ]
    assert all(chunk.to_dict()["usage"] is None for chunk in chunks)
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)
    for reply in (whole, *chunks, last):
        type(reply).model_validate(reply.to_dict())


async def test_completions_take_several_prompts_and_choices(api, client):
    request = {"model": "any", "prompt": ["the", [5, 6, 7]], "n": 2, "seed": 3, "extra_body": LONG}
    expected = [
        (await client.generate(**given, seed=seed, max_tokens=16, ignore_eos=True)).text
        for given in ({"prompt": "the"}, {"token_ids": [5, 6, 7]})
        for seed in (3, 4)
    ]
    whole = await api.completions.create(**request)
    assert [(choice.index, choice.text) for choice in whole.choices] == list(enumerate(expected))
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (4, 64)
    texts = [""] * 4
    async for chunk in await api.completions.create(**request, stream=True):
        texts[chunk.choices[0].index] += chunk.choices[0].text
    assert texts == expected


async def test_what_openai_allows_and_changes_nothing_is_accepted(api):
    request = {"model": "", "max_tokens": 9, "extra_body": LONG}
    first = await api.chat.completions.create(messages=MESSAGES, temperature=0, **request)
    (greedy,) = first.choices
    part = {
        "type": "text",
        "text": "the quick fox",
        "prompt_cache_breakpoint": {"mode": "explicit"},
    }
    request["extra_body"] = LONG | {"prompt_cache_options": {"ttl": "30m"}, "function_call": "none"}
    messages = [{"role": "user", "content": [part]}]
    reply = await api.chat.completions.create(messages=messages, top_p=0, **request)
    assert reply.choices[0].token_ids == greedy.token_ids

    echoed = [*MESSAGES, greedy.message.model_dump(), *MESSAGES]
    second = await api.chat.completions.create(messages=echoed, **request)
    assert second.usage.prompt_tokens > 2 * first.usage.prompt_tokens


async def test_logprobs(api, client):
    shared = {"temperature": 0, "max_tokens": 5}
    expected = (await client.generate(messages=MESSAGES, logprobs=2, **shared)).logprobs
    chat = await api.chat.completions.create(
        model="", messages=MESSAGES, logprobs=True, top_logprobs=2, **shared
    )
    for entry, other in zip(chat.choices[0].logprobs.content, expected, strict=True):
        assert (bytes(entry.bytes), entry.logprob) == (other.token_bytes, other.logprob)
        assert [top.logprob for top in entry.top_logprobs] == [top.logprob for top in other.top]

    letters = {"structured_outputs": {"regex": "[a-z ]{50}"}}
    (choice,) = (
        await api.completions.create(
            model="", prompt="the", logprobs=0, extra_body=letters, **shared
        )
    ).choices
    tokens, offsets = choice.logprobs.tokens, choice.logprobs.text_offset
    assert "".join(tokens) == choice.text
    assert offsets == [len("".join(tokens[:count])) for count in range(5)]
    assert [*map(dict.get, choice.logprobs.top_logprobs, tokens)] == choice.logprobs.token_logprobs


async def test_structured_output(api):
    class Verdict(pydantic.BaseModel):
        is_good: bool

    parsed = await api.chat.completions.parse(
        model="", messages=MESSAGES, response_format=Verdict, seed=0
    )
    assert isinstance(parsed.choices[0].message.parsed, Verdict)
    reply = await api.chat.completions.create(
        model="",
        messages=MESSAGES,
        response_format={"type": "json_object"},
        max_tokens=99,
        logit_bias={str(tiny.byte_level_tokenizer().token_to_id("}")): 100, **NO_KEYS},
    )
    assert isinstance(json.loads(reply.choices[0].message.content), dict)
    reply = await api.completions.create(
        model="", prompt="the", extra_body={"structured_outputs": {"choice": ["yes"]}}
    )
    assert reply.choices[0].text == "yes"


@pytest.mark.parametrize("stream", [False, True])
async def test_what_would_be_ignored_is_refused_by_name(api, stream):
    image = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]
    for fields, message in [
        ({"tools": [{"type": "function", "function": {"name": "f"}}]}, "tools are not supported"),
        ({"web_search_options": {}}, "web_search_options is not supported"),
        ({"messages": image}, "image_url is not supported"),
        ({"messages": [{"role": "function", "content": ""}]}, "messages.0.role is not valid"),
        ({"temperature": -1}, "temperature must be from 0 to 100"),
        ({"n": 0}, "n is not valid"),
        ({"top_logprobs": 2}, "top_logprobs needs logprobs"),
    ]:
        with pytest.raises(openai.BadRequestError, match=message) as failure:
            await api.chat.completions.create(
                **{"model": "", "messages": MESSAGES} | fields, stream=stream
            )
        assert failure.value.type == "invalid_request_error"
    neutral = {"tools": [], "tool_choice": "none", "user": "u", "audio": None, "store": True}
    assert (
        await api.chat.completions.create(model="", messages=MESSAGES, max_tokens=1, **neutral)
    ).choices


async def test_names_template_variables_and_salts_reach_the_request(api, cluster, monkeypatch):
    service, requests = cluster.front.service, []
    generate = service.GenerateStream
    monkeypatch.setattr(
        service, "GenerateStream", lambda r, *rest: requests.append(r) or generate(r, *rest)
    )
    await api.chat.completions.create(
        model="",
        messages=[{"role": "user", "content": "hello", "name": "Ada"}],
        max_tokens=1,
        extra_body={"chat_template_kwargs": {"enable_thinking": False}, "cache_salt": "ours"},
    )
    (request,) = requests
    assert (request.messages[0].name, request.cache_salt) == ("Ada", "ours")
    assert json.loads(request.chat_template_kwargs) == {"enable_thinking": False}


async def test_models_health_and_predict(api, http, client, cluster):
    assert [entry.id async for entry in api.models.list()] == [(await client.info()).target_model]
    assert (await http.get("/health")).status_code == 200
    expected = await client.generate("the", max_tokens=40, top_k=10, top_p=0.9, seed=1)
    assert (
        await http.post("/predict", json={"prompt": "the", "seed": 1})
    ).json() == "the" + expected.text
    assert (await http.get("/nothing")).json()["error"]["code"] == "not_found"

    await cluster.nodes[1].server.set_ready(False)
    await until(lambda: not cluster.front.is_ready)
    assert (await http.get("/health")).status_code == 503


@pytest.mark.parametrize("stream", [False, True])
async def test_overload_is_refused_and_hanging_up_stops_the_work(api, cluster, stream):
    async def endless():
        reply = await api.completions.create(
            model="", prompt="the", n=8, max_tokens=10**5, extra_body=LONG, stream=stream
        )
        async with reply:
            await asyncio.Event().wait()

    task = asyncio.create_task(endless())
    await until(lambda: cluster.nodes[1].service.session_count == 8)
    with pytest.raises(openai.RateLimitError):
        await api.completions.create(model="", prompt="the", stream=stream)
    task.cancel()
    await until(lambda: cluster.front.service.open_requests == 0)
    await cluster.wait_until_empty()


async def test_a_failure_in_mid_stream_reaches_the_client(api, cluster):
    cluster.front.fleet.patience = 0.1
    stream = await api.completions.create(
        model="", prompt="the", max_tokens=10**5, extra_body=LONG, stream=True
    )
    await cluster.nodes[1].server.stop()
    with pytest.raises(openai.APIError, match="no target has been available"):
        async for _ in stream:
            pass


async def test_other_web_pages_cannot_use_a_local_server(http, cluster):
    body, own = {"prompt": "the", "max_tokens": 1}, cluster.front.http.url
    for headers, status in [
        ({"origin": own}, 200),
        ({"origin": "https://example.com"}, 403),
        ({"origin": "null"}, 403),
        ({"origin": "http://example.com", "host": "example.com"}, 403),
        ({"host": "[::"}, 403),
    ]:
        for route in ("/v1/completions", "/predict", "/generate"):
            assert (await http.post(route, json=body, headers=headers)).status_code == status


async def test_a_key_is_needed_where_one_is_set(cluster, model):
    await cluster.serve(model(), http_port=0, listening=Listening(access=Access(["one", "two"])))
    async with httpx.AsyncClient(base_url=cluster.front.http.url) as http:
        for key, status in (("two", 200), ("three", 401)):
            headers = {"authorization": f"Bearer {key}"}
            assert (await http.get("/v1/models", headers=headers)).status_code == status
        for route in ("/v1/completions", "/v1/chat/completions", "/predict", "/generate"):
            assert (await http.post(route, json={})).status_code == 401
        assert (await http.get("/health")).status_code == 200


async def test_generated_bad_bodies_never_give_500(http):
    rng = random.Random(0)
    values = [
        None,
        True,
        0,
        -1,
        2,
        0.5,
        1e99,
        2**70,
        "",
        "x",
        "\ud800",
        "\0",
        [],
        [[]],
        [1, "a"],
        [-1],
        {},
    ]
    values += [
        {"-1": 1},
        {"type": "json_schema"},
        {"json": "["},
        [{"role": "user"}],
        [{"role": 1, "content": []}],
        float("nan"),
    ]
    names = "prompt messages n stream stream_options max_tokens stop seed logit_bias logprobs"
    names += " top_logprobs top_k temperature response_format structured_outputs rule gamma"
    names += " stop_token_ids min_tokens sampling echo chat_template_kwargs cache_salt"
    routes = dict.fromkeys(["/v1/completions", "/predict", "/generate"], ("prompt", "the"))
    routes["/v1/chat/completions"] = ("messages", MESSAGES)
    statuses = set()
    for _ in range(1200):
        route = rng.choice(list(routes))
        body = dict([routes[route]]) | {
            name: rng.choice(values) for name in rng.sample(names.split(), rng.choice([1, 2]))
        }
        data = json.dumps(body | {"max_tokens": body.get("max_tokens") or 2}).encode()
        if rng.random() < 0.1:
            data = rng.choice(
                [data[:-3], b"\xff\xfe", b"[" * 10**5, b"", b"[]", b"null", b"\xef\xbb\xbf" + data]
            )
        response = await http.post(route, content=data)
        statuses.add(response.status_code)
        assert response.status_code == 200 or response.json()["error"]["message"], (route, data)
    assert statuses == {200, 400}
    assert (await http.post("/predict", content=b" " * (2**24 + 1))).status_code == 413
