"""Writes a constraint in llguidance's notation."""

import json
import re
from collections.abc import Callable, Sequence

from llguidance import regex_to_lark

from specserve import v1
from specserve.errors import require
from specserve.grammar.regex import translate_regex
from specserve.grammar.schema import translate_schema

Spell = Callable[[bytes], list[int]]
_MOST_SPELT, _MOST_SPELT_CHARACTERS = 256, 8192  # the parser slows with each token that it names
AFTER_THINKING = "\n\n"  # fixed, so that there is no doubt where the answer starts


def to_lark(constraint: v1.Constraint, thinking: v1.Thinking, spell: Spell) -> str:
    answer = _answer(constraint, spell)
    if not thinking.closing:
        return f"start: {answer}"
    start = f"thought {_literal(AFTER_THINKING)}"
    if thinking.opening:
        start = f"({_literal(thinking.opening)} {start})?"
    thought = _regex(f"(?s:.*){re.escape(thinking.closing)}")
    return f"start: {start} answer\nthought[lazy]: {thought}\nanswer: {answer}"


def _answer(constraint: v1.Constraint, spell: Spell) -> str:
    kind = constraint.WhichOneof("kind")
    require(kind, "constraint is of a kind that this version lacks")
    if kind == "regex":
        return _regex(translate_regex(constraint.regex))
    if kind == "choices":
        return _choices(constraint.choices.values, spell)
    return f"%json {json.dumps(translate_schema(constraint.json_schema))}"


def _choices(texts: Sequence[str], spell: Spell) -> str:
    """As whole tokens, or a stray "t" could outbid "four" and leave only "three"."""
    require(texts, "constraint.choices is empty")
    if len(texts) <= _MOST_SPELT and sum(map(len, texts)) <= _MOST_SPELT_CHARACTERS:
        spellings = [spell(text.encode()) for text in dict.fromkeys(texts)]
        return " | ".join(" ".join(f"<[{t}]>" for t in tokens) or '""' for tokens in spellings)
    return f"CHOICE\nCHOICE: {' | '.join(map(_literal, texts))}"


def _literal(text: str) -> str:
    return json.dumps(text).replace("\x7f", "\\u007f")


def _regex(pattern: str) -> str:
    return f"/(?:{regex_to_lark(pattern, '')})/"
