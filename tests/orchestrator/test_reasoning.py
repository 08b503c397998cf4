"""A model that thinks before it answers."""

import itertools
import json
import random

import pytest

from specserve import v1
from tests.support import tiny
from tests.support.scripted import script

MESSAGES = [{"role": "user", "content": "the fox"}]
TEMPLATE = (
    "{% for m in messages %}<s>{{ m.reasoning_content }}{{ m.content }}</s>{% endfor %}<s>"
    "{% if enable_thinking is false %}<think></think>\n{% elif opened %}<think>\n{% endif %}"
)
BASE, MARKERS = tiny.byte_level_tokenizer(), ["<think>", "</think>"]
TOKENIZERS = [tiny.with_tokens(BASE, MARKERS), tiny.with_tokens(BASE, special=MARKERS), BASE]


@pytest.fixture(params=TOKENIZERS, ids=["added", "special", "spelt"])
def saying(request, cluster, model):
    """A client of a model that says a text for as long as it may, and otherwise anything."""
    tokenizer = request.param

    async def start(text):
        folder = model(tokenizer=tokenizer, template=TEMPLATE)
        client = await cluster.serve(folder, folder, http_port=0)
        width = tokenizer.get_vocab_size()
        texts = [tokenizer.decode([token], False) for token in range(width)]

        def logits(tokens):
            prompt = tokens[len(tokens) - tokens[::-1].index(0) :]
            rest = text.removeprefix(tokenizer.decode(prompt, False))
            fits = {t: len(texts[t]) for t in range(2, width) if rest.startswith(texts[t])}
            return dict.fromkeys(range(width), 0) | {tiny.EOS: 0.5} | fits

        for node in cluster.nodes:
            script(node, logits)
        return client

    return start


@pytest.mark.parametrize("opened", [False, True])
async def test_a_grammar_starts_when_the_thinking_ends(saying, opened):
    client = await saying("<think>\nfive? <b> no</think>\n\nfour")
    request = {"messages": MESSAGES, "chat_template_kwargs": {"opened": opened}, "temperature": 0}
    for gamma in (0, 5):
        reply = await client.generate(**request, choices=["three", "four", "five"], gamma=gamma)
        assert (reply.text, reply.reasoning_content.lstrip()) == ("four", "five? <b> no")
        assert 0 < reply.usage.reasoning_tokens < reply.usage.completion_tokens
    reply = await client.generate(**request, json_schema={"const": {"a": 1}}, stop="?")
    assert (json.loads(reply.text), reply.finish_reason) == ({"a": 1}, "stop")
    assert (await client.generate(**request, choices=["\n a"])).text == "\n a"


async def test_a_model_that_does_not_think_just_answers(saying):
    client = await saying("five")
    for variables in ({}, {"enable_thinking": False}):
        request = {"messages": MESSAGES, "chat_template_kwargs": variables, "temperature": 0}
        for text in ("five", "<think>", "<think>a</think>\n\nb", "<thi"):
            reply = await client.generate(**request, choices=[text])
            assert (reply.text, reply.reasoning_content) == (text, "")


async def test_thinking_over_http_whole_streamed_and_sent_back(saying, cluster):
    await saying("<think>hm</think>\nsay <think>")
    api, request = await cluster.openai(), {"model": "", "temperature": 0}
    first = await api.chat.completions.create(messages=MESSAGES, **request)
    message = first.choices[0].message
    assert (message.content, message.reasoning_content) == ("say <think>", "hm")
    assert first.usage.completion_tokens_details.reasoning_tokens > 2

    async with api.chat.completions.stream(messages=MESSAGES, **request) as stream:
        streamed = (await stream.get_final_completion()).choices[0].message
    assert (streamed.content, streamed.reasoning_content) == ("say <think>", "hm")

    sizes = [
        (await api.chat.completions.create(messages=[*MESSAGES, m], **request)).usage.prompt_tokens
        for m in (message, {"role": "assistant", "content": message.content})
    ]
    assert sizes[0] == sizes[1] + 2
    raw = await api.completions.create(prompt="<s>", max_tokens=40, **request)
    assert raw.choices[0].text == "<think>hm</think>\nsay <think>"


def test_the_split_does_not_depend_on_where_tokens_end():
    from orchestrator.text.reasoning import ReasoningSplitter

    rng, thinking = random.Random(0), v1.Thinking(opening="<think>", closing="</think>")
    for text, expected in [
        ("\n<think>a</thi</think>\n\n\nb</think>", ("a</thi", "\nb</think>")),
        ("<think>a</thi", ("a</thi", "")),
        (" <thin", ("", " <thin")),
        ("a<think>b</think>", ("", "a<think>b</think>")),
    ]:
        for _ in range(50):
            ends = [0, *sorted(rng.choices(range(len(text)), k=rng.randint(0, 9))), len(text)]
            splitter = ReasoningSplitter(thinking, is_constrained=False, marked=str)
            parts = [splitter.add(text[a:b], b == len(text)) for a, b in itertools.pairwise(ends)]
            assert tuple(map("".join, zip(*parts, strict=True))) == expected
