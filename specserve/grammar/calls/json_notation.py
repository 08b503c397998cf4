"""Arguments as a JSON object."""

import json
from collections.abc import Callable

from specserve.grammar.calls.notation import Notation
from specserve.grammar.rules import Rules, json_value
from specserve.grammar.subschemas import Schema


class JsonNotation(Notation):
    def rule(self, schema: Schema, is_strict: bool, rules: Rules) -> str:
        return rules.add(json_value(json.dumps(schema), is_lenient=not is_strict))

    def reader(self, schema: Schema, marked: Callable[[str], str]) -> "_Reader":
        return _Reader()


class _Reader:
    """It need only find where the object ends."""

    def __init__(self) -> None:
        self._depth, self._is_in_string, self._is_escaped = 0, False, False

    def add(self, text: str) -> tuple[str, str | None]:
        text = text if self._depth else text.lstrip()
        for end, character in enumerate(text, 1):
            if self._is_escaped:
                self._is_escaped = False
            elif character == '"':
                self._is_in_string = not self._is_in_string
            elif self._is_in_string:
                self._is_escaped = character == "\\"
            elif character in "{}":
                self._depth += 1 if character == "{" else -1
                if not self._depth:
                    return text[:end], text[end:]
        return text, None
