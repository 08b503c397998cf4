"""What editors send: predictions, infill, and the fields of vLLM's and llama.cpp's clients."""

import asyncio
import random

import pytest

from specserve.errors import InvalidRequest
from tests.support import tiny
from tests.support.scripted import recite

TOKENIZER = tiny.byte_level_tokenizer()
USER = {"role": "user", "content": "the fox"}


def words(seed, count):
    rng = random.Random(seed)
    return "".join(" " + "".join(rng.choices("abcdefghijklmnop", k=4)) for _ in range(count))


async def reciting(cluster, model, text, **settings):
    target = await cluster.target(model())
    recite(target, [5], [*TOKENIZER.encode(text).ids, tiny.EOS])
    return await cluster.orchestrator([target], **settings)


@pytest.mark.parametrize("rule", ["coupled", "google"])
async def test_a_prediction_is_found_again_after_each_edit(cluster, model, rule):
    start, middle, end = words(0, 25), words(1, 25), words(2, 25)
    client = await reciting(cluster, model, text := f"{start} NEW{middle}{end}", http_port=0)
    prediction = f"{start}{middle} GONE{end}"
    reply = await client.generate(token_ids=[5], prediction=prediction, rule=rule, gamma=32)
    usage = reply.usage
    assert reply.text == text and usage.completion_tokens > 10 * reply.timings.rounds
    assert usage.accepted_prediction_tokens > 0.9 * usage.completion_tokens
    assert 0 < usage.rejected_prediction_tokens < 80

    api, given = await cluster.openai(), {"prediction": {"type": "content", "content": prediction}}
    given["gamma"] = 32
    reply = await api.completions.create(model="", prompt=[5], max_tokens=500, extra_body=given)
    details = reply.usage.completion_tokens_details
    assert details.accepted_prediction_tokens == usage.accepted_prediction_tokens


async def test_no_prediction_changes_the_text_and_a_misleading_one_is_given_up(cluster, model):
    client = await cluster.serve(model(), model(noise=0.2))
    request = {"prompt": "the", "seed": 3, "max_tokens": 200, "regex": "[a-d ]{400}"}
    expected = await client.generate(**request, gamma=0)
    rng = random.Random(0)
    misleading = "".join(rng.choices("abcd ", k=450))
    for prediction in (expected.text, expected.text[40:], "x", misleading):
        reply = await client.generate(**request, prediction=prediction)
        assert reply.token_ids == expected.token_ids
    reply = await client.generate(**request, prediction=misleading, gamma=4)
    assert reply.usage.rejected_prediction_tokens < 40


async def test_suffix_fills_in_the_middle(cluster, model):
    markers = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"]
    tokenizer = tiny.with_tokens(TOKENIZER, markers)
    client = await cluster.serve(model(tokenizer=tokenizer))
    before, after, middle = map(tokenizer.token_to_id, markers)
    code = TOKENIZER.encode(markers[2]).ids  # a file may well spell one
    assert await client.tokenize("a", suffix=markers[2]) == [
        before,
        *TOKENIZER.encode("a").ids,
        after,
        *code,
        middle,
    ]
    client = await cluster.serve(model())
    with pytest.raises(InvalidRequest, match="suffix needs a model with infill tokens"):
        await client.generate("a", suffix="b")


async def test_the_fields_that_shape_a_prompt(cluster, model):
    template = tiny.CHAT_TEMPLATE + "{{ reasoning_effort }}{{ enable_thinking }}"
    client = await cluster.serve(model(template=template))

    async def prompt(**options):
        return (await client.generate(**options, echo=True, max_tokens=0)).prompt

    begun = [USER, {"role": "assistant", "content": "It is "}]
    assert (
        await prompt(messages=begun, continue_final_message=True)
        == "<s>user: the fox</s><s>assistant: It is "
    )
    assert await prompt(messages=[USER], add_generation_prompt=False) == "<s>user: the fox</s>"
    assert (await prompt(messages=[USER], reasoning_effort="max")).endswith(":highTrue")
    assert (await prompt(messages=[USER], reasoning_effort="none")).endswith(":lowFalse")
    assert await prompt(prompt="~" * 2000 + "^|", truncate_prompt_tokens=3) == "~^|"
    reply = await client.generate(
        "~" * 2000, truncate_prompt_tokens=-1, max_tokens=12, ignore_eos=True
    )
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (500, 12)
    for options, reason in [
        ({"reasoning_effort": "some"}, "reasoning_effort must be one of"),
        ({"truncate_prompt_tokens": -2}, "truncate_prompt_tokens must be"),
        ({"continue_final_message": True, "add_generation_prompt": True}, "set only one of"),
    ]:
        with pytest.raises(InvalidRequest, match=reason):
            await client.generate(messages=[USER], **options)


async def test_the_fields_that_shape_a_text(cluster, model):
    client = await reciting(cluster, model, "one<s>two; three")
    for options, text in [
        ({}, "onetwo; three"),
        ({"skip_special_tokens": False}, "one<s>two; three"),
        ({"stop": "o; t"}, "onetw"),
        ({"stop": "o; t", "include_stop_str_in_output": True}, "onetwo; t"),
    ]:
        assert (await client.generate(token_ids=[5], **options)).text == text


async def test_cache_prompt_off_neither_reads_nor_feeds_the_cache(cluster, model):
    client, cached = await cluster.serve(model()), []
    for setting in (False, None, False, True):
        reply = await client.generate(token_ids=[7] * 193, max_tokens=1, cache_prompt=setting)
        cached.append(reply.usage.cached_tokens)
    assert cached == [0, 0, 0, 192]


async def test_an_urgent_request_takes_the_cache_from_its_callers_older_ones(cluster, model):
    client = await cluster.orchestrator([await cluster.target(model(), cache_gb=0.0004)])
    ended = []

    async def run(name, token, count, priority):
        await client.generate(
            token_ids=[token] * 300, max_tokens=count, priority=priority, ignore_eos=True
        )
        ended.append(name)

    await asyncio.gather(
        *(run("usual", token, 200, 0) for token in range(5, 11)), run("urgent", 4, 200, -1)
    )
    assert ended.index("urgent") < 2


async def test_gbnf(cluster, model):
    client = await cluster.serve(model(), model(noise=0.2))
    sums = '# sums\r\nroot ::= term ("+" term){2}\r\nterm ::= [0-9] | "(" [0-9] "*" term ")"\r\n'
    for seed in range(5):
        text = (await client.generate("a", grammar=sums, seed=seed, gamma=3)).text
        assert text.count("+") == 2 and isinstance(eval(text), int)
    overlapping = 'root ::= word "ab" "c"\nword ::= [ab]{1,4}'
    assert (await client.generate("a", grammar=overlapping, seed=0)).text.endswith("abc")
    chain = "".join(f'r{i} ::= "a" r{i + 1}?\n' for i in range(998))
    assert (
        await client.generate("a", grammar=f'root ::= r0\n{chain}r998 ::= "b"', max_tokens=3)
    ).text
    for grammar, reason in [
        ('root ::= "a', "not valid GBNF"),
        ('start ::= "a"', "No 'root' rule"),
        ("root ::= " + "(" * 2000, "over 1000 rules"),
        ("root ::= " + "(" * 900 + '"a"' + ")" * 900, "not valid GBNF"),
    ]:
        with pytest.raises(InvalidRequest, match=reason):
            await client.generate("a", grammar=grammar)
