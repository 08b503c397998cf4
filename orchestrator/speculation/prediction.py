"""Looks up draft tokens in a request's `prediction`, for as long as the output follows it."""

from bisect import bisect_left
from collections.abc import Callable

from orchestrator.request import Request
from specserve.protocol.proposals import Proposal, given_chain

_MATCH = 3  # tokens by which the output finds its way back into the prediction
_PRIOR_RUN = 15  # tokens between edits, until that has been seen


class Prediction:
    def __init__(self, request: Request) -> None:
        self._request, self._text, self._seen = request, request.prediction, len(request.prompt)
        self._places: dict[tuple[int, ...], list[int]] = {}  # where each run of _MATCH ends
        for end in range(_MATCH, len(self._text)):
            self._places.setdefault(tuple(self._text[end - _MATCH : end]), []).append(end)
        self._at, self._run = 0, _MATCH  # of the next token; and those before it that matched
        self._least_run, self._proposed = _MATCH, 0
        self._kept, self._misses = _PRIOR_RUN, 1

    def propose(self, tokens: list[int], best_length: Callable[[float], int]) -> Proposal | None:
        """None leaves the round to the draft. `best_length` is by the chance of each token."""
        start, first = self._seen, self._at
        for end in range(start + 1, len(tokens) + 1):
            self._follow(tokens, end)
        self._seen = len(tokens)
        if self._proposed:
            pairs = zip(tokens[start:], self._text[first : first + self._proposed], strict=False)
            self._learn(sum(token == predicted for token, predicted in pairs))

        request, self._proposed = self._request, 0
        if self._run < self._least_run:
            return None
        chance = self._kept / (self._kept + self._misses)
        room = len(request.prompt) + request.max_tokens - len(tokens) - 1
        chain = self._text[self._at : self._at + min(request.gamma or best_length(chance), room)]
        self._proposed = len(chain)
        return given_chain(chain, request.decoding.rule) if chain else None

    def _learn(self, kept: int) -> None:
        """A prediction that keeps misleading must match for longer before it is tried again."""
        self._kept, self._misses = self._kept + kept, self._misses + (kept < self._proposed)
        self._least_run = self._least_run + 1 if kept < min(2, self._proposed) else _MATCH

    def _follow(self, tokens: list[int], end: int) -> None:
        if self._run and self._text[self._at : self._at + 1] == tokens[end - 1 : end]:
            self._at, self._run = self._at + 1, self._run + 1
        elif places := self._places.get(tuple(tokens[end - _MATCH : end])):
            self._at = places[min(bisect_left(places, self._at), len(places) - 1)]
            self._run = _MATCH
        else:
            self._run = 0
