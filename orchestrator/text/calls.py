"""Tells the calls in an answer from its text, as it comes."""

import functools
import re
import secrets
from collections.abc import Callable
from typing import Any

from specserve import v1
from specserve.grammar.calls.formats import FORMATS, TOOL_NAME, Parts, Pattern, markers
from specserve.grammar.calls.notation import Reader
from specserve.grammar.calls.parameters import read_parameters
from specserve.overlap import start_of_overlap


class CallParser:
    """After an opening, a grammar vouches for all that follows."""

    def __init__(
        self,
        calls: v1.Calls,
        marked: Callable[[str], str],
        is_constrained: bool,
        may_open_with: Callable[[str], bool],
    ) -> None:
        """A constrained answer is calls from its start, or has none."""
        self._form = form = FORMATS[calls.format]
        self._tools, self._marked, self._may_open_with = calls.tools, marked, may_open_with
        self.markers = [*map(marked, markers(form))]
        self._first = [*map(marked, (*form.openings, *form.first_openings))]
        self._anywhere = [] if is_constrained else [*map(marked, form.openings)]
        self._unsaid = [*map(marked, form.unsaid)]
        self._initials = {marker[0] for marker in self._anywhere + self._unsaid}
        self._held = self._space = ""
        self._reader: Reader | None = None
        self.is_opened, self.lead, self.count = False, "", 0

    @property
    def are_whole(self) -> bool:
        """There are calls, and the last one's arguments have ended."""
        return self.count > 0 and self._reader is None

    def add(self, piece: str, is_last: bool, out: Any) -> str:
        """The text that is settled now. The next parts of calls are added to `out`."""
        self._held += piece
        text = "" if self.is_opened else self._text(is_last)
        while self.is_opened and self._held:
            if self._reader:
                arguments, rest = self._reader.add(self._held)
                if arguments:
                    if not out or out[-1].index != self.count - 1:
                        out.add(index=self.count - 1)
                    out[-1].arguments += arguments
                self._held, self._reader = rest or "", self._reader if rest is None else None
            elif head := (self._later_head if self.count else self._first_head).match(self._held):
                tool = next(tool for tool in self._tools if tool.name == head["name"])
                out.add(index=self.count, id=f"call_{secrets.token_hex(12)}", name=tool.name)
                self._reader = self._form.notation.reader(read_parameters(tool), self._marked)
                self._held, self.count = self._held[head.end() :], self.count + 1
            else:
                break
        return text

    def _text(self, is_last: bool) -> str:
        """White space is held back too, and dropped if a call follows it."""
        text, safe = self._held, len(self._held)
        if self._first:
            start = text.lstrip()
            if any(start.startswith(m) and self._opens(start[len(m) :]) for m in self._first):
                return ""
            if not is_last and any(marker[:-1].startswith(start) for marker in self._first):
                return ""
            self._first = []
        if not self._initials.isdisjoint(text):
            for marker in self._unsaid:
                text = text.replace(marker, "")
            for marker in self._anywhere:
                before, found, after = text.partition(marker)
                if found and self._opens(after):
                    return (self._space + before).rstrip()
            safe = min(start_of_overlap(text, marker) for marker in self._anywhere + self._unsaid)
        if is_last:
            return self._space + text
        text, self._held = self._space + text[:safe], text[safe:]
        said = text.rstrip()
        self._space = text[len(said) :]
        return said

    def _opens(self, lead: str) -> bool:
        if self._may_open_with(lead):
            self.is_opened, self.lead, self._held = True, lead, lead
        return self.is_opened

    @functools.cached_property
    def _first_head(self) -> re.Pattern[str]:
        return self._head(())

    @functools.cached_property
    def _later_head(self) -> re.Pattern[str]:
        return self._head((*self._form.after_arguments, *self._form.between))

    def _head(self, before: Parts) -> re.Pattern[str]:
        """Matches all up to the next call's arguments."""
        form, name = self._form, f"(?P<name>{TOOL_NAME})"
        return re.compile(
            rf"\s*{self._regex((*before, *form.before_name))}{name}{self._regex(form.after_name)}"
        )

    def _regex(self, parts: Parts) -> str:
        return "".join(
            re.escape(self._marked(part))
            if isinstance(part, str)
            else part.regex
            if isinstance(part, Pattern)
            else f"(?:{self._regex(part)})?"
            for part in parts
        )
