"""A notation is how a call's arguments are written. Whichever it is, clients get JSON."""

from collections.abc import Callable
from typing import Protocol

from specserve.errors import require
from specserve.grammar.regex import translate_regex
from specserve.grammar.rules import ANY_TEXT, Rules
from specserve.grammar.subschemas import Schema, walk

# What a notation with rules of its own enforces, besides the bounds of numbers.
_ENFORCED = frozenset(
    {"type", "enum", "const", "anyOf", "$ref", "$defs", "definitions", "$schema"}
    | {"properties", "required", "additionalProperties", "items", "minItems", "maxItems"}
    | {"pattern", "minLength", "maxLength", "multipleOf"}
    | {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"}
)


class Reader(Protocol):
    def add(self, text: str) -> tuple[str, str | None]:
        """The JSON that is settled now, and once the arguments have ended, the text after them."""


class Notation(Protocol):
    markers: tuple[str, ...] = ()  # that may be special tokens

    def rule(self, schema: Schema, is_strict: bool, rules: Rules) -> str: ...

    def reader(self, schema: Schema, marked: Callable[[str], str]) -> Reader: ...


def require_enforced(schema: Schema) -> None:
    others = sorted({keyword for node in walk(schema) for keyword in node} - _ENFORCED)
    require(not others, f"strict cannot enforce {', '.join(others)[:200]} for this model")


def string_patterns(node: Schema) -> list[str]:
    """For a string that is written with no escapes."""
    patterns = []
    if isinstance(pattern := node.get("pattern"), str):
        start, end = "" if pattern[:1] == "^" else ANY_TEXT, "" if pattern[-1:] == "$" else ANY_TEXT
        patterns.append(f"{start}(?:{translate_regex(pattern)}){end}")
    if node.keys() & {"minLength", "maxLength"}:
        least, most = count(node, "minLength") or 0, count(node, "maxLength")
        patterns.append(f"(?s:.{{{least},{'' if most is None else most}}})")
    return patterns


def count(node: Schema, keyword: str) -> int | None:
    value = node.get(keyword)
    require(value is None or (type(value) is int and value >= 0), f"{keyword} must be a count")
    return value
