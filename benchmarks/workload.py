"""Spec-Bench's questions as token ids, so that every system is given exactly the same prompt."""

import functools
from collections import defaultdict

from transformers import AutoTokenizer

from specserve_cli.flags import DEFAULT_TARGET
from specserve_cli.prompts import read_prompts


@functools.cache
def tokenizer():
    return AutoTokenizer.from_pretrained(DEFAULT_TARGET)


def chat(*turns):
    roles = ["user", "assistant"] * len(turns)
    messages = [{"role": role, "content": text} for role, text in zip(roles, turns, strict=False)]
    return tokenizer().apply_chat_template(messages, add_generation_prompt=True)["input_ids"]


class Workload:
    """The first two questions of each category are for tuning, and the rest for reporting."""

    def __init__(self, file):
        self._questions = defaultdict(list)
        for prompt in read_prompts(file):
            self._questions[prompt.labels["category"]].append(prompt.options["prompt"])

    def tuning(self, per_category=1):
        return self._take(0, min(per_category, 2))

    def reporting(self, per_category=1):
        return self._take(2, 2 + per_category)

    def texts(self, per_category):
        """The reporting questions, for a model with any tokenizer."""
        groups = self._questions.values()
        return [
            t for at in range(2, 2 + per_category) for texts in groups for t in texts[at : at + 1]
        ]

    def short(self, count):
        """Distinct reporting prompts, from the categories whose questions are a line or two."""
        groups = [self._questions[name][2:] for name in ("math_reasoning", "qa", "translation")]
        return [chat(text) for row in zip(*groups, strict=False) for text in row][:count]

    def document(self, index, tokens):
        """A request to summarise news, of about this many tokens in all."""
        text = "\n\n".join(self._questions["summarization"][2 + 7 * index :][:7])
        return tokenizer().decode(tokenizer().encode(text)[: tokens - len(chat(""))])

    def _take(self, start, stop):
        groups = self._questions.items()
        return [(name, chat(text)) for name, texts in groups for text in texts[start:stop]]
