"""Tells a reasoning model's thinking from its answer."""

from collections.abc import Callable

from specserve import v1
from specserve.grammar.lark import AFTER_THINKING
from specserve.overlap import start_of_overlap
from specserve.vocabulary import THINKING_MARKERS

# As in `v1.Thinking`: opening, closing and gap. The last two are Gemma 4's and gpt-oss's.
_STYLES = (
    *((opening, closing, None) for opening, closing in THINKING_MARKERS),
    ("<|channel>thought", "<channel|>", ""),
    ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant", "<|channel|>final<|message|>"),
)


def find_thinking(template: str, prompt: str) -> v1.Thinking | None:
    """The template shows a model's markers, and the end of a prompt whether it will think now."""
    for opening, closing, gap in _STYLES:
        if opening in template or (closing in template and not gap):
            end = prompt[-100:].rstrip()
            if end.endswith(closing) != bool(gap):  # with a gap, that is how every turn begins
                return None
            opening = "" if end.endswith(opening) else opening
            return v1.Thinking(opening=opening, closing=closing, gap=gap)
    return None


class ReasoningSplitter:
    """Only the start of an output can open the thinking. Later, a marker is ordinary text."""

    def __init__(
        self, thinking: v1.Thinking, is_constrained: bool, marked: Callable[[str], str]
    ) -> None:
        self.markers = [*map(marked, (thinking.opening, thinking.closing, thinking.gap))]
        self._opening, self._closing, self._gap = self.markers
        self._is_constrained = is_constrained  # white space is then the grammar's to decide
        self.is_thinking = not thinking.opening
        self._most_breaks = 0 if thinking.HasField("gap") else len(AFTER_THINKING)
        self._breaks = 0  # that may still come between thinking and answer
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
            self.is_thinking, self._breaks = False, self._most_breaks
        if self._breaks:
            skipped = min(self._breaks, len(text) - len(text.lstrip("\n")))
            text = text[skipped:]
            self._breaks = 0 if text else self._breaks - skipped
        if self._gap:
            if self._gap[:-1].startswith(text) and not is_last:
                self._held = text
                return thought, ""
            text, self._gap = text.removeprefix(self._gap), ""
        return thought, text
