"""Writes a constraint in llguidance's notation."""

import json
import re

from llguidance import regex_to_lark

from specserve import v1
from specserve.errors import require
from specserve.grammar.regex import translate_regex
from specserve.grammar.schema import translate_schema

AFTER_THINKING = "\n\n"  # fixed, so that there is no doubt where the answer starts


def to_lark(constraint: v1.Constraint, thinking: v1.Thinking) -> str:
    if not thinking.closing:
        return f"start: {_answer(constraint)}"
    start = f"thought {_literal(AFTER_THINKING)}"
    if thinking.opening:
        start = f"({_literal(thinking.opening)} {start})?"
    thought = _regex(f"(?s:.*){re.escape(thinking.closing)}")
    return f"start: {start} answer\nthought[lazy]: {thought}\nanswer: {_answer(constraint)}"


def _answer(constraint: v1.Constraint) -> str:
    kind = constraint.WhichOneof("kind")
    require(kind, "constraint is of a kind that this version lacks")
    if kind == "regex":
        return _regex(translate_regex(constraint.regex))
    if kind == "choices":
        require(constraint.choices.values, "constraint.choices is empty")
        return f"CHOICE\nCHOICE: {' | '.join(map(_literal, constraint.choices.values))}"
    return f"%json {json.dumps(translate_schema(constraint.json_schema))}"


def _literal(text: str) -> str:
    return json.dumps(text).replace("\x7f", "\\u007f")


def _regex(pattern: str) -> str:
    return f"/(?:{regex_to_lark(pattern, '')})/"
