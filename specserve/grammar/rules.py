"""The parts that a grammar in llguidance's notation, Lark, is put together from."""

import json
import re
from collections.abc import Callable

from llguidance import regex_to_lark

from specserve.grammar.schema import translate_schema
from specserve.vocabulary import MARK, marked_token

ANY_TEXT = "(?s:.*)"


def quoted(text: str) -> str:
    return json.dumps(text).replace("\x7f", "\\u007f")


def regex(pattern: str) -> str:
    return f"/(?:{regex_to_lark(pattern, '')})/"


def json_value(schema: str, is_lenient: bool = False) -> str:
    return f"%json {json.dumps(translate_schema(schema, is_lenient))}"


class Rules:
    def __init__(self, marked: Callable[[str], str]) -> None:
        """`marked` is the vocabulary's."""
        self._marked, self._count, self.lines = marked, 0, list[str]()

    def name(self, stem: str = "rule") -> str:
        self._count += 1
        return f"{stem}_{self._count}"

    def add(self, body: str, name: str = "", option: str = "") -> str:
        name = name or self.name()
        self.lines.append(f"{name}{option}: {body}")
        return name

    def marker(self, text: str) -> str:
        """A text of the model's own, in which the spelling of a special token is that token."""
        pieces = filter(None, MARK.split(self._marked(text)))
        return " ".join(f"<[{marked_token(p)}]>" if MARK.match(p) else quoted(p) for p in pieces)

    def until(self, closing: str, *patterns: str) -> str:
        """Text that matches all the patterns, up to and with a marker."""
        terms = [*map(regex, patterns or [ANY_TEXT])]
        if MARK.match(self._marked(closing)):
            return f"{self.add(' & '.join(terms), self.name('TEXT'))} {self.marker(closing)}"
        if patterns:  # or the marker could come before they are met
            terms.append("~" + regex(ANY_TEXT + re.escape(closing) + ANY_TEXT))
        return self.add(f"({' & '.join(terms)}) {quoted(closing)}", option="[lazy]")
