"""Tiny models with each family's markers and kind of template, that say what a test tells them."""

import functools
from dataclasses import dataclass

from tests.support import tiny
from tests.support.scripted import script

WEATHER = {
    "name": "weather",
    "description": "Today's weather",
    "parameters": {
        "type": "object",
        "properties": {"city": {"type": "string"}, "days": {"type": "integer", "maximum": 7}},
        "required": ["city"],
    },
}
CLOCK = {"name": "clock"}
ARGUMENTS = {"city": 'Zü"rich }', "days": 2}
_JSON = '{"city": "Zü\\"rich }", "days": 2}'
_TEMPLATE = (
    "{# SIGNS #}{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}"
    "<s>{{ m.role }}:{{ m.reasoning_content }}{{ m.content }}{{ m.tool_call_id }}"
    "{% for c in m.tool_calls %}{{ c | tojson }}{% endfor %}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>START{% endif %}"
)


@dataclass(frozen=True)
class Family:
    signs: str
    call: str  # of WEATHER with ARGUMENTS
    two_calls: str = ""  # that, and CLOCK
    added: tuple[str, ...] = ()
    special: tuple[str, ...] = ()
    start: str = ""
    thinking: str = ""  # "hm", as the family marks it
    answer: str = ""  # what comes before its text

    @property
    def tokenizer(self):
        return tiny.with_tokens(tiny.byte_level_tokenizer(), self.added, self.special)

    @property
    def template(self):
        return _TEMPLATE.replace("SIGNS", self.signs).replace("START", self.start)


_HERMES = f'<tool_call>\n{{"name": "weather", "arguments": {_JSON}}}\n</tool_call>'
_HERMES_TWO = _HERMES + '\n<tool_call>\n{"name": "clock", "arguments": {}}\n</tool_call>'
_XML = (
    '<tool_call>\n<function=weather>\n<parameter=city>\nZü"rich }\n</parameter>\n'
    "<parameter=days>\n2\n</parameter>\n</function>\n</tool_call>"
)
_LIST = f'[TOOL_CALLS][{{"name": "weather", "arguments": {_JSON}'
_GEMMA = '<|tool_call>call:weather{city:<|"|>Zü"rich }<|"|>,days:2}<tool_call|>'
_TAGS = ("<tool_call>", "</tool_call>", "<think>", "</think>")
_SIGNS = '<tool_call> "arguments" <think>'
FAMILIES = {
    "hermes": Family(_SIGNS, _HERMES, _HERMES_TWO, _TAGS, thinking="<think>hm</think>\n\n"),
    "hermes spelt": Family(_SIGNS, _HERMES, _HERMES_TWO, thinking="<think>hm</think>\n\n"),
    "qwen-xml": Family(
        "<tool_call> <function= <parameter=",
        _XML,
        _XML + "\n<tool_call>\n<function=clock>\n</function>\n</tool_call>",
        _TAGS,
    ),
    "mistral": Family(
        "[TOOL_CALLS] [ARGS]",
        f"[TOOL_CALLS]weather[CALL_ID]abcdefgh1[ARGS]{_JSON}",
        f"[TOOL_CALLS]weather[ARGS]{_JSON}[TOOL_CALLS]clock[ARGS]{{}}",
        special=("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"),
    ),
    "mistral-list": Family(
        "[TOOL_CALLS]",
        _LIST + "}]",
        _LIST + ', "id": "abcdefgh1"}, {"name": "clock", "arguments": {}}]',
        special=("[TOOL_CALLS]",),
    ),
    "llama3": Family(
        '<|start_header_id|> "parameters": ', f'{{"name": "weather", "parameters": {_JSON}}}'
    ),
    "gemma4": Family(
        "<|tool_call>call: <|channel>thought",
        _GEMMA,
        _GEMMA + "<|tool_call>call:clock{}<tool_call|>",
        special=("<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>", "<channel|>"),
        thinking="<|channel>thoughthm<channel|>",
    ),
    "harmony": Family(
        "<|channel|>commentary <|call|> <|channel|>analysis<|message|>",
        f"<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{_JSON}",
        special=("<|channel|>", "<|message|>", "<|constrain|>", "<|start|>", "<|end|>"),
        start="<|end|><|start|>assistant",
        thinking="<|channel|>analysis<|message|>hm<|end|><|start|>assistant",
        answer="<|channel|>final<|message|>",
    ),
}


class Talker:
    """It says `reply(prompt)`. Where a grammar forbids that, it says whatever is allowed."""

    def __init__(self, family):
        self.family, self._tokenizer, self.reply = family, family.tokenizer, lambda _: ""
        self.prompts = []

    async def start(self, cluster, model, **settings):
        shape = {"template": self.family.template, "max_position_embeddings": 4096}
        folder = model(tokenizer=self._tokenizer, **shape)
        self.client = await cluster.serve(folder, folder, http_port=0, **settings)
        for node in cluster.nodes:
            # A draft may be given only the end of a prompt.
            seen = self.prompts if hasattr(node.service, "engine") else []
            script(node, functools.partial(self._logits, seen))
        return self

    def says(self, text):
        self.reply = lambda _: text

    async def ask(self, **options):
        request = {"messages": [{"role": "user", "content": "Well?"}], "tools": [WEATHER, CLOCK]}
        return await self.client.generate(
            **request | {"temperature": 0, "max_tokens": 300} | options
        )

    def _logits(self, seen, tokens):
        tokenizer, anything = (
            self._tokenizer,
            dict.fromkeys(range(self._tokenizer.get_vocab_size()), 0),
        )
        start = len(tokens) - tokens[::-1].index(0) if 0 in tokens else 0
        prompt = tokenizer.decode(tokens[:start], False)
        if prompt not in seen:
            seen.append(prompt)
        wanted = [
            *tokenizer.encode(self.family.start).ids,
            *tokenizer.encode(self.reply(prompt)).ids,
        ]
        said = len(tokens) - start
        return anything | {tiny.EOS: 25} | ({wanted[said]: 50} if said < len(wanted) else {})
