"""A tool loop through clients that others wrote, whole and streamed."""

import json

import agents
import anthropic
import httpx
import openai
import pytest
from langchain_core.messages import HumanMessage
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI

from specserve.rpc.security import Access
from specserve.rpc.server import Listening
from tests.support.talking import ARGUMENTS, CLOCK, FAMILIES, WEATHER, Talker

HERMES, ANSWER = FAMILIES["hermes"], "It is sunny at noon."
QUESTION = {"role": "user", "content": "Well?"}
RESULTS = {"weather": "sunny", "clock": "noon"}
streamed_or_not = pytest.mark.parametrize("streams", [False, True])


@pytest.fixture
async def talker(cluster, model):
    """It answers only once it has been given back its thinking, its calls and both results."""
    listening = Listening(access=Access(["secret"]), drain_seconds=0)
    talker = await Talker(HERMES).start(cluster, model, listening=listening)
    talker.url = cluster.front.http.url

    def reply(prompt):
        history = prompt.partition("assistant:")[2]
        is_whole = all(text in history for text in ("Zü", "tool:sunny", "tool:noon"))
        return HERMES.thinking + (ANSWER if is_whole else f"Let me see.\n{HERMES.two_calls}")

    talker.reply = reply
    return talker


@pytest.fixture
async def api(talker):
    async with openai.AsyncOpenAI(base_url=f"{talker.url}/v1", api_key="secret") as client:
        yield client


@pytest.fixture
async def claude(talker):
    async with anthropic.AsyncAnthropic(base_url=talker.url, api_key="secret") as client:
        yield client


def weather(city: str, days: int) -> str:
    """Today's weather"""
    assert {"city": city, "days": days} == ARGUMENTS
    return "sunny"


def clock() -> str:
    """The time"""
    return "noon"


@streamed_or_not
async def test_chat_completions(api, talker, streams):
    tools, messages = [{"type": "function", "function": f} for f in (WEATHER, CLOCK)], [QUESTION]

    async def ask(**options):
        request = {"model": "m", "messages": messages, "tools": tools} | options
        if not streams:
            return (await api.chat.completions.create(**request)).choices[0]
        async with api.chat.completions.stream(**request) as stream:
            return (await stream.get_final_completion()).choices[0]

    named = await ask(tool_choice={"type": "function", "function": {"name": "clock"}}, seed=1)
    assert [call.function.name for call in named.message.tool_calls] == ["clock"]
    first = await ask()
    assert (first.finish_reason, first.message.content) == ("tool_calls", "Let me see.")
    assert json.loads(first.message.tool_calls[0].function.arguments) == ARGUMENTS
    messages.append(first.message)
    for call in first.message.tool_calls:
        messages.append(
            {"role": "tool", "tool_call_id": call.id, "content": RESULTS[call.function.name]}
        )
    assert (await ask()).message.content == ANSWER
    assert "assistant:hmLet me see." in talker.prompts[-1]


@streamed_or_not
async def test_responses(api, talker, streams):
    tools, items = [{"type": "function", **f} for f in (WEATHER, CLOCK)], [QUESTION]

    async def ask(**options):
        request = {
            "model": "m",
            "input": items,
            "tools": tools,
            "instructions": "Be brief",
        } | options
        if not streams:
            return await api.responses.create(**request)
        async with api.responses.stream(**request) as stream:
            events = [event async for event in stream]
        assert [event.sequence_number for event in events] == [*range(len(events))]
        response = events[-1].response
        done = [event.item.id for event in events if event.type == "response.output_item.done"]
        assert done == [item.id for item in response.output]
        return response

    cut = await ask(max_output_tokens=5)
    assert (cut.status, cut.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    first = await ask()
    kinds = ["reasoning", "message", "function_call", "function_call"]
    assert [item.type for item in first.output] == kinds
    items += first.output
    for call in first.output[2:]:
        items.append(
            {"type": "function_call_output", "call_id": call.call_id, "output": RESULTS[call.name]}
        )
    last = await ask()
    assert (last.output_text, last.status) == (ANSWER, "completed")
    assert last.usage.input_tokens_details.cached_tokens > 0
    assert talker.prompts[-1].count("assistant:") == 1
    assert (
        "system:Be brief" in talker.prompts[-1] and "assistant:hmLet me see." in talker.prompts[-1]
    )
    with pytest.raises(openai.BadRequestError, match="previous_response_id is not supported"):
        await ask(previous_response_id=first.id)


@streamed_or_not
@pytest.mark.parametrize("kind", [agents.OpenAIResponsesModel, agents.OpenAIChatCompletionsModel])
async def test_the_agents_sdk(api, kind, streams):
    tools = [*map(agents.function_tool, (weather, clock))]
    agent = agents.Agent("helper", instructions="Be brief", model=kind("m", api), tools=tools)
    settings = agents.RunConfig(tracing_disabled=True)
    if streams:
        result = agents.Runner.run_streamed(agent, "Well?", run_config=settings)
        assert len([event async for event in result.stream_events()]) > 10
    else:
        result = await agents.Runner.run(agent, "Well?", run_config=settings)
    assert result.final_output == ANSWER


@streamed_or_not
@pytest.mark.parametrize("responses", [False, True])
async def test_langchain(talker, responses, streams):
    tools, messages = {"weather": tool(weather), "clock": tool(clock)}, [HumanMessage("Well?")]
    settings = {"base_url": f"{talker.url}/v1", "api_key": "secret", "model": "m"}
    async with httpx.AsyncClient() as http:
        chat = ChatOpenAI(
            **settings, streaming=streams, use_responses_api=responses, http_async_client=http
        ).bind_tools([*tools.values()])
        messages.append(first := await chat.ainvoke(messages))
        messages += [tools[call["name"]].invoke(call) for call in first.tool_calls]
        assert (await chat.ainvoke(messages)).text == ANSWER


@streamed_or_not
async def test_anthropic(claude, talker, streams):
    tools = [{"name": "weather", "input_schema": WEATHER["parameters"]}]
    tools.append({"name": "clock", "input_schema": {"type": "object"}})
    messages, thinking = [QUESTION], {"type": "enabled", "budget_tokens": 1024}
    request = {"model": "m", "messages": messages, "tools": tools, "thinking": thinking}
    request["system"] = [
        {"type": "text", "text": "Be brief", "cache_control": {"type": "ephemeral"}}
    ]

    async def ask(**options):
        if not streams:
            return await claude.messages.create(**request | {"max_tokens": 2000} | options)
        async with claude.messages.stream(**request | {"max_tokens": 2000} | options) as stream:
            return await stream.get_final_message()

    first = await ask()
    assert [block.type for block in first.content] == ["thinking", "text", "tool_use", "tool_use"]
    assert (first.stop_reason, first.content[2].input) == ("tool_use", ARGUMENTS)
    results = [
        {"type": "tool_result", "tool_use_id": use.id, "content": RESULTS[use.name]}
        for use in first.content[2:]
    ]
    messages += [
        {"role": "assistant", "content": first.content},
        {"role": "user", "content": results},
    ]
    last, count = await ask(), await claude.messages.count_tokens(**request)
    assert (last.content[1].text, last.stop_reason) == (ANSWER, "end_turn")
    assert last.usage.input_tokens + last.usage.cache_read_input_tokens == count.input_tokens
    assert "assistant:hmLet me see." in talker.prompts[-1]
    stopped = await ask(stop_sequences=[" at"])
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", " at")
    cut = await ask(messages=[QUESTION], max_tokens=first.usage.output_tokens - 45)
    assert (cut.stop_reason, cut.content[-1].type) == ("max_tokens", "tool_use")


@pytest.mark.parametrize("path", ["chat/completions", "responses", "messages"])
async def test_long_tool_lists_are_told_apart_and_checked_each_time(talker, path):
    def body(description, **more):
        schema = "input_schema" if path == "messages" else "parameters"
        tools = [{"name": "clock", "description": description, schema: {"type": "object"}}]
        turns = {"input" if path == "responses" else "messages": [QUESTION]}
        return turns | {"tools": tools, "max_tokens": 1, "user": "." * 5000} | more

    headers = {"authorization": "Bearer secret"}
    async with httpx.AsyncClient(base_url=f"{talker.url}/v1", headers=headers) as http:
        for description in ("early", "late", "early"):
            talker.prompts.clear()
            reply = await http.post(path, json=body(description))
            assert reply.status_code == 200 and description in talker.prompts[-1]
            assert path != "responses" or reply.json()["tools"][0]["description"] == description
        for bad, field in [(body(7), "tools.0.description"), (body("late", top_k="x"), "top_k")]:
            for _ in range(2):
                refusal = (await http.post(path, json=bad)).json()["error"]["message"]
                assert refusal.startswith(f"{field} is not valid")


async def test_each_dialect_refuses_in_its_own_shape(api, claude):
    image = {"type": "image", "source": {"type": "url", "url": "x"}}
    for messages, key, status, kind, reason in [
        ([QUESTION], "wrong", 401, "authentication_error", "valid key"),
        ([{"role": "user", "content": [image]}], "secret", 400, "invalid_request_error", "image"),
        (
            [{"role": "user", "content": "~" * 5000}],
            "secret",
            400,
            "invalid_request_error",
            "too long",
        ),
    ]:
        with pytest.raises(anthropic.APIStatusError) as refusal:
            client = claude.with_options(api_key=key)
            await client.messages.create(model="m", messages=messages, max_tokens=1)
        error, body = refusal.value, refusal.value.body
        assert (error.status_code, body["type"], body["error"]["type"]) == (status, "error", kind)
        assert reason in body["error"]["message"] and error.request_id
    for options, reason in [
        ({"input": [{"type": "item_reference", "id": "1"}]}, "its type must be"),
        ({"input": "a", "tools": [{"type": "web_search"}]}, "tools.0.type"),
        ({"input": "a", "background": True}, "background"),
    ]:
        with pytest.raises(openai.BadRequestError, match=reason):
            await api.responses.create(model="m", **options)
