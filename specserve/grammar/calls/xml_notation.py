"""Arguments as Qwen3-Coder writes them: a tag for each, around a bare string or else JSON."""

import json
from collections.abc import Callable
from typing import Any

from specserve.grammar.calls.notation import Notation, require_enforced, string_patterns
from specserve.grammar.rules import Rules, json_value, quoted
from specserve.grammar.subschemas import Schema, listed, named, referent
from specserve.overlap import start_of_overlap

_OPENING, _AFTER_KEY, _CLOSING, _END = "<parameter=", ">\n", "\n</parameter>\n", "</function>"
_NULLS = ("null", "None")


class XmlNotation(Notation):
    def rule(self, schema: Schema, is_strict: bool, rules: Rules) -> str:
        if is_strict:
            require_enforced(schema)
        shared = {key: schema[key] for key in ("$defs", "definitions") if key in schema}
        members, required = [], listed(schema, "required")
        for key, node in named(schema, "properties").items():
            if string := _string(schema, node):
                value = _bare(*string, rules)
            else:
                own = json.dumps(shared | node if isinstance(node, dict) else {})
                value = f"{rules.add(json_value(own, not is_strict))} {quoted(_CLOSING)}"
            member = f"({quoted(_OPENING + key + _AFTER_KEY)} {value})"
            members.append(member if key in required else f"{member}?")
        return rules.add(f"{' '.join(members)} {quoted(_END)}")

    def reader(self, schema: Schema, marked: Callable[[str], str]) -> "_Reader":
        return _Reader(schema)


def _string(root: Schema, node: Any) -> tuple[Schema, bool] | None:
    """If the value is a string, or a string or null: the string's schema, and whether it may be."""
    options = listed(node, "anyOf", "oneOf") or [node] if isinstance(node, dict) else []
    options = [referent(root, o) if "$ref" in o else o for o in options if isinstance(o, dict)]
    kinds = [(kind, o) for o in options if isinstance(o, dict) for kind in _kinds(o)]
    others = [(kind, option) for kind, option in kinds if kind != "null"]
    if [kind for kind, _ in others] == ["string"]:
        return others[0][1], len(kinds) > 1
    return None


def _kinds(node: Schema) -> list[Any]:
    values = listed(node, "enum", "const")
    is_text = values and all(isinstance(value, str) for value in values)
    return listed(node, "type") or ["string" if is_text else None]


def _bare(node: Schema, may_be_null: bool, rules: Rules) -> str:
    texts = [value for value in listed(node, "enum", "const") if isinstance(value, str)]
    options = [quoted(text + _CLOSING) for text in (*texts, *_NULLS * may_be_null)]
    free = [] if texts else [rules.until(_CLOSING, *string_patterns(node))]
    return f"({' | '.join(options + free)})"


class _Reader:
    def __init__(self, schema: Schema) -> None:
        self._schema, self._held, self._separator = schema, "", "{"
        self._is_in_value = self._is_string = self._needs_quote = self._may_be_null = False

    def add(self, text: str) -> tuple[str, str | None]:
        self._held, out = self._held + text, ""
        while True:
            if self._is_in_value:
                out += self._value()
                if self._is_in_value:
                    return out, None
            if self._held.startswith(_END):
                return out + ("{}" if self._separator == "{" else "}"), self._held[len(_END) :]
            tag, found, rest = self._held.partition(_AFTER_KEY)
            if not found:
                return out, None
            key = tag.removeprefix(_OPENING)
            string = _string(self._schema, named(self._schema, "properties").get(key))
            self._is_string = self._needs_quote = string is not None
            self._may_be_null = string is not None and string[1]
            out += f"{self._separator}{json.dumps(key, ensure_ascii=False)}: "
            self._held, self._separator, self._is_in_value = rest, ", ", True

    def _value(self) -> str:
        value, is_closed, rest = self._held.partition(_CLOSING)
        if self._may_be_null and is_closed and value in _NULLS:
            self._held, self._is_in_value = rest, False
            return "null"
        if not is_closed:
            if self._may_be_null and any((n + _CLOSING).startswith(value) for n in _NULLS):
                return ""
            safe = start_of_overlap(value, _CLOSING)
            value, rest = value[:safe], value[safe:]
        self._held, self._is_in_value, self._may_be_null = rest, not is_closed, False
        if not self._is_string:
            return value
        start, self._needs_quote = 0 if self._needs_quote else 1, False
        return json.dumps(value, ensure_ascii=False)[start : None if is_closed else -1]
