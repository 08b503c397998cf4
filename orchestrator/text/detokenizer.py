"""Turns tokens into text as they come, and holds back whatever is not yet settled."""

import codecs
from collections.abc import Sequence

from orchestrator.fleet.served_model import ServedModel


class Detokenizer:
    def __init__(self, model: ServedModel, prompt: Sequence[int], is_constrained: bool) -> None:
        self._model, self._text = model, model.vocabulary.text
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._length = 0
        # SentencePiece drops the space that starts a text. A grammar has counted it, though.
        self._starts_text = not is_constrained and not any(map(self._text, prompt))

    def add(self, token: int) -> str:
        data = self._text(token)
        if self._starts_text and data:
            self._starts_text = False
            if not self._model.tokenizer.decode([token]).startswith(" "):
                data = data.removeprefix(b" ")
        piece = self._decoder.decode(data)
        self._length += len(piece)
        return piece

    def offset(self, token: int) -> int:
        """Of the character that `token`, if it came next, would begin or go on with."""
        unfinished, _ = self._decoder.getstate()
        first_byte = self._text(token)[:1] or b" "
        return self._length + len((unfinished + first_byte).decode(errors="replace")) - 1

    def flush(self) -> str:
        return self._decoder.decode(b"", final=True)


class StopStrings:
    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._held = ""

    def add(self, piece: str, may_stop: bool) -> tuple[str, bool]:
        """The text that is safe to send, and whether `piece` completed a stop string."""
        text, old = self._held + piece, len(self._held)
        if may_stop:
            found = [text.find(stop, max(0, old - len(stop) + 1)) for stop in self._stops]
            if starts := [start for start in found if start >= 0]:
                self._held = ""
                return text[: min(starts)], True
        safe = min((start_of_overlap(text, stop) for stop in self._stops), default=len(text))
        self._held = text[safe:]
        return text[:safe], False

    def flush(self) -> str:
        return self._held


def start_of_overlap(text: str, stop: str) -> int:
    """Where the longest end of `text` begins that more text could turn into `stop`."""
    start = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return len(text) if start < 0 else start
