"""What the clients of OpenAI, vLLM and llama.cpp send, and what they expect back."""

import httpx
import openai
import pydantic
import pytest

from tests.support import tiny
from tests.support.scripted import recite

MESSAGES = [{"role": "user", "content": "the quick fox"}]


@pytest.fixture
async def api(cluster, model):
    await cluster.serve(model(), model(noise=0.05), http_port=0)
    return await cluster.openai()


@pytest.fixture
async def chat(cluster, api):
    http = await cluster.enter_async_context(httpx.AsyncClient(base_url=str(api.base_url)))

    async def post(**fields):
        body = {"messages": MESSAGES, "seed": 1, "max_tokens": 12, "ignore_eos": True} | fields
        reply = (await http.post("chat/completions", json=body)).json()
        assert "error" not in reply, (fields, reply)
        return reply["choices"][0]["message"]["content"], reply["usage"]["total_tokens"]

    return post


async def test_several_choices_through_the_sdks_stream_helper(api):
    request = {"model": "", "messages": MESSAGES, "n": 6, "seed": 2, "max_tokens": 12}
    request |= {"logprobs": True, "extra_body": {"gamma": 2}}
    whole = await api.chat.completions.create(**request)
    async with api.chat.completions.stream(**request) as stream:
        chunks = [event.chunk async for event in stream if event.type == "chunk"]
        streamed = stream.current_completion_snapshot
    openings = [
        (c.index, c.delta.role, c.delta.content) for chunk in chunks[:6] for c in chunk.choices
    ]
    assert openings == [(index, "assistant", "") for index in range(6)]
    for ours, theirs in zip(streamed.choices, whole.choices, strict=True):
        assert (ours.message.content, ours.message.role) == (theirs.message.content, "assistant")
        assert ours.logprobs.content == theirs.logprobs.content


async def test_values_that_mean_unset_change_nothing(chat):
    expected = await chat()
    vllm = {
        "top_k": -1,
        "min_p": 0,
        "stop": [],
        "stop_token_ids": [],
        "bad_words": [],
        "priority": 0,
    }
    vllm |= {"use_beam_search": False, "length_penalty": 1.0, "skip_special_tokens": True}
    vllm |= {"add_generation_prompt": True, "add_special_tokens": False, "guided_json": None}
    llama = {"top_k": 0, "typical_p": 1.0, "mirostat": 0, "mirostat_tau": 5, "n_probs": 0}
    llama |= {"repeat_penalty": 1, "repeat_last_n": 64, "grammar": "", "cache_prompt": True}
    llama |= {"logit_bias": [], "dry_multiplier": 0, "dry_base": 1.75, "id_slot": -1, "lora": []}
    others = [{"stop": ""}, {"stop": ["", None]}, {"top_k": 2**53}, {"response_format": {}}]
    for fields in (vllm, llama, *others, {"chat_template_kwargs": {"enable_thinking": None}}):
        assert await chat(**fields) == expected
    for fields in ({"max_tokens": -1}, {"n_predict": -1}, {"max_completion_tokens": 2**53}):
        assert (await chat(**fields))[1] == 512
    assert len({await chat(seed=-1) for _ in range(3)}) == 3


async def test_llama_cpps_spellings_mean_the_same(chat):
    first, schema = {"temperature": 0}, {"enum": ["a", "b"]}
    for theirs, ours in [
        ({"repeat_penalty": 0.3}, {"repetition_penalty": 0.3}),
        ({"n_predict": 3}, {"max_tokens": 3}),
        ({"logit_bias": [[40, 90], [41, False]]}, {"logit_bias": {"40": 90, "41": -100}}),
        ({"json_schema": schema}, {"structured_outputs": {"json": schema}}),
        ({"response_format": {"type": "json_object", "schema": schema}}, {"json_schema": schema}),
    ]:
        shared = first | {"ignore_eos": False}
        assert (
            await chat(**shared, **theirs) == await chat(**shared, **ours) != await chat(**shared)
        )
    with pytest.raises(AssertionError, match="repeat_last_n is not supported"):
        await chat(repeat_penalty=1.1, repeat_last_n=64)


async def test_every_shape_of_a_text_message(chat):
    def history(**fields):
        return {"messages": [*MESSAGES, {"role": "assistant", **fields}, *MESSAGES]}

    said, silent = await chat(**history(content="no")), await chat(**history(content=""))
    for fields in (
        {"content": None, "refusal": "no"},
        {"content": [{"type": "refusal", "refusal": "no"}]},
        {"content": ["no"], "tool_calls": None, "audio": None, "annotations": []},
    ):
        assert await chat(**history(**fields)) == said != silent
    for fields in ({}, {"content": None}, {"content": []}):
        assert await chat(**history(**fields)) == silent


@pytest.mark.filterwarnings("ignore:Pydantic serializer")  # the SDK's own
async def test_the_sdks_parsed_message_can_be_sent_back(api):
    class Verdict(pydantic.BaseModel):
        is_good: bool

    request = {"model": "", "response_format": Verdict, "seed": 0}
    first = await api.chat.completions.parse(messages=MESSAGES, **request)
    message = first.choices[0].message
    for sent in (message, message.model_dump(warnings=False)):
        second = await api.chat.completions.parse(messages=[*MESSAGES, sent, *MESSAGES], **request)
        assert second.usage.prompt_tokens > 2 * first.usage.prompt_tokens


async def test_the_drafts_guesses_are_not_the_callers_prediction(api):
    prediction = {"type": "content", "content": "not at all"}
    reply = await api.chat.completions.create(
        model="",
        messages=MESSAGES,
        prediction=prediction,
        max_tokens=30,
        seed=1,
        extra_body={"gamma": 3},
    )
    details = reply.usage.completion_tokens_details
    assert (details.accepted_prediction_tokens, details.rejected_prediction_tokens) == (0, 3)


async def test_a_prompt_past_the_context_has_the_code_that_agents_look_for(api):
    for repeats in (600, 200_000):
        messages = [{"role": "user", "content": "q" * repeats}]
        with pytest.raises(
            openai.BadRequestError, match="maximum context length is 512"
        ) as failure:
            await api.chat.completions.create(model="", messages=messages)
        assert failure.value.code == "context_length_exceeded"


@pytest.mark.parametrize("tokenizer", [tiny.byte_level_tokenizer(), tiny.sentencepiece_tokenizer()])
async def test_logprobs_where_a_character_spans_tokens(cluster, model, tokenizer):
    await cluster.serve(model(tokenizer=tokenizer, template="w"), http_port=0)
    api, prompt = await cluster.openai(), tokenizer.encode("w").ids
    *wide, letter = tokenizer.encode("中z").ids[-4:]
    recite(cluster.nodes[0], prompt, [letter, *wide, 0, wide[0], letter, tiny.EOS])
    (whole,) = (await api.completions.create(model="", prompt=prompt, logprobs=1)).choices
    stream = await api.completions.create(model="", prompt=prompt, logprobs=1, stream=True)
    offsets = [at async for chunk in stream for at in chunk.choices[0].logprobs.text_offset]
    assert whole.text == "z中\ufffdz"
    assert offsets == whole.logprobs.text_offset == [0, 1, 1, 1, 2, 2, 3, 4]
    assert whole.logprobs.tokens[:3] == ["z", r"bytes:\xe4", r"bytes:\xb8"]

    (chat,) = (
        await api.chat.completions.create(model="", messages=MESSAGES, logprobs=True)
    ).choices
    data = b"".join(bytes(entry.bytes) for entry in chat.logprobs.content)
    assert data.decode(errors="replace") == chat.message.content == whole.text


@pytest.mark.parametrize("tokenizer", [tiny.t5_tokenizer(), tiny.word_tokenizer(40)])
async def test_logprobs_with_a_tokenizer_that_has_no_bytes(cluster, model, tokenizer):
    await cluster.serve(model(tokenizer=tokenizer), http_port=0)
    extra = {"ignore_eos": True, "return_token_ids": True}
    reply = await (await cluster.openai()).completions.create(
        model="",
        prompt=[7],
        logprobs=3,
        seed=0,
        logit_bias={"0": -100, "1": -100, "2": -100},
        extra_body=extra,
    )
    (choice,) = reply.choices
    assert "".join(choice.logprobs.tokens) == choice.text
    assert tokenizer.decode([7, *choice.token_ids]) == tokenizer.decode([7]) + choice.text


async def test_an_added_token_is_its_own_text(cluster, model):
    tokenizer = tiny.with_tokens(tiny.byte_level_tokenizer(), ["été"])
    client = await cluster.serve(model(tokenizer=tokenizer))
    assert (await client.generate("the", logit_bias={320: 100}, max_tokens=2)).text == "étéété"
