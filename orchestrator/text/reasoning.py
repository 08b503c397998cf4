"""Tells a reasoning model's thinking from its answer."""

from orchestrator.text.detokenizer import start_of_overlap
from specserve import v1
from specserve.grammar.lark import AFTER_THINKING
from specserve.vocabulary import THINKING_MARKERS


def find_thinking(template: str, prompt: str) -> v1.Thinking | None:
    """The template shows a model's markers, and the end of a prompt whether it will think now."""
    for opening, closing in THINKING_MARKERS:
        if opening in template or closing in template:
            end = prompt[-100:].rstrip()
            if end.endswith(closing):
                return None
            return v1.Thinking(opening="" if end.endswith(opening) else opening, closing=closing)
    return None


class ReasoningSplitter:
    """Only the start of an output can open the thinking. Later, a marker is ordinary text."""

    def __init__(self, thinking: v1.Thinking, is_constrained: bool) -> None:
        self._opening, self._closing = thinking.opening, thinking.closing
        self._is_constrained = is_constrained  # white space is then the grammar's to decide
        self.is_thinking = bool(thinking.closing) and not thinking.opening
        self._gap = 0  # line breaks that may still come between thinking and answer
        self._held = ""

    def add(self, piece: str, is_last: bool) -> tuple[str, str]:
        """The thinking and the answer that are settled now."""
        text, thought, self._held = self._held + piece, "", ""
        if self._opening:
            start = text if self._is_constrained else text.lstrip()
            if start.startswith(self._opening):
                text, self.is_thinking = start.removeprefix(self._opening), True
            elif self._opening.startswith(start) and not is_last:
                self._held = text
                return "", ""
            self._opening = ""
        if self.is_thinking:
            thought, closing, text = text.partition(self._closing)
            if not closing:
                safe = len(thought) if is_last else start_of_overlap(thought, self._closing)
                self._held = thought[safe:]
                return thought[:safe], ""
            self.is_thinking, self._gap = False, len(AFTER_THINKING)
        if self._gap:
            skipped = min(self._gap, len(text) - len(text.lstrip("\n")))
            text = text[skipped:]
            self._gap = 0 if text else self._gap - skipped
        return thought, text
