"""Reads an output token by token: its thinking, its text, its calls, and where it stops."""

from typing import Any

from orchestrator.fleet.served_model import ServedModel
from orchestrator.request import Request
from orchestrator.text.calls import CallParser
from orchestrator.text.detokenizer import Detokenizer, StopStrings
from orchestrator.text.reasoning import ReasoningSplitter
from specserve import v1
from specserve.protocol.decoding import constraint_key
from specserve.vocabulary import MARK, marked_token


class Transcript:
    def __init__(self, request: Request, model: ServedModel) -> None:
        self._request, self._model = request, model
        self.end_tokens = frozenset(request.decoding.end_tokens)
        self.count = self.reasoning_tokens = 0
        self.stop_string = ""
        self.new_decoding: v1.Decoding | None = None  # set once a token has opened a call

        is_constrained, marked = bool(request.decoding.constraint), model.vocabulary.marked
        shows_special = not request.skips_special_tokens
        self.detokenizer = Detokenizer(model, request.prompt, is_constrained, shows_special)
        self._stops = StopStrings(request.stop, request.includes_stop) if request.stop else None
        self._splitter, self._calls, markers = None, None, []
        if (thinking := request.decoding_message.thinking).closing:
            self._splitter = ReasoningSplitter(thinking, is_constrained, marked)
            markers += self._splitter.markers
        if request.calls:
            self._calls = CallParser(request.calls, marked, is_constrained, self._may_open_with)
            markers += self._calls.markers
        self._marks = {marked_token(mark): mark for mark in MARK.findall("".join(markers))}
        self._once_opened = request.constraint_once_opened

    def add(self, token: int, tool_calls: Any) -> tuple[str, str, str]:
        """The thinking and text that `token` releases, and the finish reason if it is the last.

        What it releases of calls is added to `tool_calls`.
        """
        self.count += 1
        request, is_end = self._request, token in self.end_tokens
        is_last = is_end or self.count == request.max_tokens
        thought, text = "", ""
        if not is_end or request.includes_stop:
            text = self._marks.get(token) or self.detokenizer.add(token)
        if is_last:
            text += self.detokenizer.flush()
        if splitter := self._splitter:
            was_thinking = splitter.is_thinking
            thought, text = splitter.add(text, is_last)
            if was_thinking or splitter.is_thinking:
                self.reasoning_tokens = self.count
        if calls := self._calls:
            text = calls.add(text, is_last, tool_calls)
        if self._marks:
            thought, text = self._unmarked(thought), self._unmarked(text)
        if stops := self._stops:
            text, self.stop_string = stops.add(text, self.count > request.decoding.min_tokens)
            text += stops.flush() if is_last or (calls and calls.is_opened) else ""
        if self.stop_string or is_end:
            return thought, text, "tool_calls" if calls and calls.are_whole else "stop"
        if calls and calls.is_opened and self._once_opened:
            self._constrain(self._once_opened, calls.lead)
        return thought, text, "length" if is_last else ""

    def _may_open_with(self, lead: str) -> bool:
        """Whether what a token has after the opening of a call could be the call's start."""
        if self._once_opened is None:  # a grammar has seen to that
            return True
        key = constraint_key(v1.Decoding(constraint=self._once_opened))
        is_whole = not self.detokenizer.is_inside_character
        return is_whole and (not lead or self._model.grammars.allows_start(key, lead))

    def _constrain(self, constraint: v1.Constraint, lead: str) -> None:
        self.new_decoding = decoding = v1.Decoding()
        decoding.CopyFrom(self._request.decoding_message)
        decoding.ClearField("thinking")
        decoding.constraint.CopyFrom(constraint)
        decoding.constraint_start = len(self._request.prompt) + self.count
        decoding.constraint_lead, self._once_opened = lead, None

    def _unmarked(self, text: str) -> str:
        if self._request.skips_special_tokens:
            return MARK.sub("", text)
        return MARK.sub(lambda m: self._model.vocabulary.name(marked_token(m[0])).decode(), text)
