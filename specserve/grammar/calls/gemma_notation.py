"""Arguments as Gemma 4 writes them: like JSON, but with bare keys and a marker for quotes."""

import json
import re
from collections.abc import Callable
from typing import Any

from specserve.grammar.calls.notation import Notation, count, require_enforced, string_patterns
from specserve.grammar.rules import Rules, json_value, quoted, regex
from specserve.grammar.subschemas import Schema, listed, named, referent
from specserve.overlap import start_of_overlap

_QUOTE, _BARE_KEY = '<|"|>', r"[A-Za-z0-9_$.-]+"
_KINDS = ("object", "array", "string", "number", "boolean", "null")
_PUNCTUATION = re.compile(r"([{}\[\],:])")
_BOUNDS = frozenset({"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"})


class GemmaNotation(Notation):
    markers = (_QUOTE,)

    def rule(self, schema: Schema, is_strict: bool, rules: Rules) -> str:
        """From after the opening brace."""
        if is_strict:
            require_enforced(schema)
        return _Writer(schema, rules).arguments()

    def reader(self, schema: Schema, marked: Callable[[str], str]) -> "_Reader":
        return _Reader(marked(_QUOTE))


class _Writer:
    def __init__(self, root: Schema, rules: Rules) -> None:
        self._root, self._rules, self._quote = root, rules, rules.marker(_QUOTE)
        self._anything: Schema = {}
        self._names: dict[int, str] = {}
        self._waiting: list[Schema] = []

    def arguments(self) -> str:
        start = self._rules.add(self._members(self._root))
        for node in self._waiting:  # which grows
            self._rules.add(
                " | ".join(self._options(node)) or regex("[^\\s\\S]"), self._value(node)
            )
        return start

    def _value(self, node: Any) -> str:
        node = node if isinstance(node, dict) and node else self._anything
        if id(node) not in self._names:
            self._names[id(node)] = self._rules.name()
            self._waiting.append(node)
        return self._names[id(node)]

    def _options(self, node: Schema) -> list[str]:
        if "$ref" in node:
            return [self._value(referent(self._root, node))]
        if node.keys() & {"const", "enum"}:
            return [
                *map(self._constant, [node["const"]] if "const" in node else listed(node, "enum"))
            ]
        if "type" not in node and (
            parts := listed(node, "anyOf", "oneOf") or listed(node, "allOf")[:1]
        ):
            return [*map(self._value, parts)]
        return [self._of_kind(kind, node) for kind in listed(node, "type") or _KINDS]

    def _of_kind(self, kind: str, node: Schema) -> str:
        if kind == "object":
            return f'"{{" {self._members(node)}'
        if kind == "string":
            return f"{self._quote} {self._rules.until(_QUOTE, *string_patterns(node))}"
        if kind != "array":
            own = {"type": kind} | {key: node[key] for key in node.keys() & _BOUNDS}
            return self._rules.add(json_value(json.dumps(own)))
        item, least, most = (
            self._value(node.get("items")),
            count(node, "minItems"),
            count(node, "maxItems"),
        )
        if most == 0:
            return '"[" "]"'
        others = f'("," {item}){{{max(0, (least or 0) - 1)},{most - 1 if most else ""}}}'
        return f'"[" ({item} {others * (most != 1)}){"" if least else "?"} "]"'

    def _members(self, node: Schema) -> str:
        """And the closing brace. The template sorts keys, so the model does."""
        properties, required = named(node, "properties"), listed(node, "required")
        if not properties and (others := node.get("additionalProperties", True)) is not False:
            member = f'{regex(_BARE_KEY)} ":" {self._value(others)}'
            return f'({member} ("," {member})*)? "}}"'
        first = later = '"}"'  # what may follow no member, and what may follow one
        for key in sorted(properties, key=str.lower, reverse=True):
            member = f'{self._key(key)} ":" {self._value(properties[key])} {later}'
            is_optional = key not in required
            first = self._rules.add(member + f" | {first}" * is_optional)
            later = self._rules.add(f'"," {member}' + f" | {later}" * is_optional)
        return first

    def _key(self, key: str) -> str:
        return quoted(key) if re.fullmatch(_BARE_KEY, key) else self._constant(key)

    def _constant(self, value: Any) -> str:
        if isinstance(value, str):
            return f"{self._quote} {quoted(value)} {self._quote}"
        if isinstance(value, list):
            return '"[" ' + ' "," '.join(map(self._constant, value)) + ' "]"'
        if isinstance(value, dict):
            members = (f'{self._key(key)} ":" {self._constant(value[key])}' for key in value)
            return '"{" ' + ' "," '.join(members) + ' "}"'
        return quoted(json.dumps(value))


class _Reader:
    def __init__(self, quote: str) -> None:
        self._quote, self._held, self._opening = quote, "", "{"
        self._depth, self._is_in_string = 1, False

    def add(self, text: str) -> tuple[str, str | None]:
        out, text, self._opening = self._opening, self._held + text, ""
        while True:
            run, quote, text = text.partition(self._quote)
            if self._is_in_string:
                safe = len(run) if quote else start_of_overlap(run, self._quote)
                out, self._held = out + json.dumps(run[:safe], ensure_ascii=False)[1:-1], run[safe:]
            else:
                *pieces, self._held = _PUNCTUATION.split(run)
                for at in range(0, len(pieces), 2):
                    word, sign = pieces[at].strip(), pieces[at + 1]
                    out += (json.dumps(word) if word and sign == ":" else word) + sign
                    self._depth += (sign == "{") - (sign == "}")
                    if not self._depth:
                        return out, "".join([*pieces[at + 2 :], self._held, quote, text])
            if not quote:
                return out, None
            out, self._is_in_string = out + '"', not self._is_in_string
