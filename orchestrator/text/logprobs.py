"""Writes the target's log probabilities into responses."""

from collections.abc import Container
from typing import Any

from orchestrator.fleet.served_model import ServedModel


class LogprobWriter:
    def __init__(self, model: ServedModel, count: int, end_tokens: Container[int] = ()) -> None:
        self._vocabulary, self._end_tokens = model.vocabulary, end_tokens
        self._count = min(count, model.vocab_size)

    def add(self, entries: Any, token: int, value: float, position: Any = None) -> Any:
        """`position` is a record of LOGPROBS, which has the alternatives."""
        entry = entries.add(
            token_id=token,
            token_bytes=self._vocabulary.name(token),
            logprob=value,
            is_special=token in self._end_tokens or not self._vocabulary.text(token),
        )
        if position is not None and (count := self._count):
            top, (*_, best, values) = entry.top, position.item()
            for other, value in zip(best[:count].tolist(), values[:count].tolist(), strict=True):
                self.add(top, other, value)
        return entry
