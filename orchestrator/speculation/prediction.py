"""Looks up draft tokens in a request's `prediction`, for as long as the output follows it."""

from bisect import bisect_left

from orchestrator.request import Request
from specserve.protocol.limits import MAX_GAMMA
from specserve.protocol.proposals import Proposal, given_chain

_MATCH = 3  # tokens by which the output finds its way back into the prediction


class Prediction:
    def __init__(self, request: Request) -> None:
        self._request, self._text, self._seen = request, request.prediction, len(request.prompt)
        self._places: dict[tuple[int, ...], list[int]] = {}  # where each run of _MATCH ends
        for end in range(_MATCH, len(self._text)):
            self._places.setdefault(tuple(self._text[end - _MATCH : end]), []).append(end)
        self._at, self._run = 0, _MATCH  # of the next token; and those before it that matched
        self._least_run, self._was_proposed = _MATCH, False

    def propose(self, tokens: list[int]) -> Proposal | None:
        """None leaves the round to the draft."""
        start, first = self._seen, self._at
        for end in range(start + 1, len(tokens) + 1):
            self._follow(tokens, end)
        self._seen = len(tokens)
        if self._was_proposed:  # a prediction that keeps misleading must match for longer
            was_right = tokens[start : start + 2] == self._text[first : first + 2]
            self._least_run = _MATCH if was_right else self._least_run + 1

        request = self._request
        room = len(request.prompt) + request.max_tokens - len(tokens) - 1
        size = max(0, min(2 * self._run, request.gamma or MAX_GAMMA, room))
        chain = self._text[self._at : self._at + size] if self._run >= self._least_run else ()
        self._was_proposed = bool(chain)
        return given_chain(chain, request.decoding.rule) if chain else None

    def _follow(self, tokens: list[int], end: int) -> None:
        if self._run and self._text[self._at : self._at + 1] == tokens[end - 1 : end]:
            self._at, self._run = self._at + 1, self._run + 1
        elif places := self._places.get(tuple(tokens[end - _MATCH : end])):
            self._at = places[min(bisect_left(places, self._at), len(places) - 1)]
            self._run = _MATCH
        else:
            self._run = 0
