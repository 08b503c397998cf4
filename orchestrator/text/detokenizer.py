"""Turns tokens into text as they come, and holds back whatever is not yet settled."""

import codecs
from collections.abc import Sequence

from orchestrator.fleet.served_model import ServedModel
from specserve.overlap import start_of_overlap


class Detokenizer:
    def __init__(
        self, model: ServedModel, prompt: Sequence[int], is_constrained: bool, shows_special: bool
    ) -> None:
        self._model, vocabulary = model, model.vocabulary
        self._text = vocabulary.name if shows_special else vocabulary.text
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

    @property
    def is_inside_character(self) -> bool:
        return bool(self._decoder.getstate()[0])

    def flush(self) -> str:
        return self._decoder.decode(b"", final=True)


class StopStrings:
    def __init__(self, stops: Sequence[str], is_kept: bool) -> None:
        self._stops, self._is_kept = stops, is_kept
        self._held = ""

    def add(self, piece: str, may_stop: bool) -> tuple[str, str]:
        """The text that is safe to send, and the stop string that `piece` completed, if any."""
        text, old = self._held + piece, len(self._held)
        if may_stop:
            places = [(text.find(stop, max(0, old - len(stop) + 1)), stop) for stop in self._stops]
            if found := [place for place in places if place[0] >= 0]:
                (start, stop), self._held = min(found), ""
                return text[:start] + stop * self._is_kept, stop
        safe = min((start_of_overlap(text, stop) for stop in self._stops), default=len(text))
        self._held = text[safe:]
        return text[:safe], ""

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held
