"""The guesses of one round, from the model and from lookup, each with its chance of being kept."""

import heapq
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from draft_service.calibration import Calibration, Evidence, lookup_evidence, model_evidence
from draft_service.order import Order
from draft_service.suffix_index import SuffixIndex
from specserve import v1
from specserve.engine.sessions import TokenSequence
from specserve.protocol.tree import ROOT

_NEGLIGIBLE = 0.015  # a chance too small to be worth even a free row
_WORTH_A_LOOKUP = 0.06
_FAR_BEHIND = 0.005  # of the weight of the model's best token: too little for a guess


@dataclass(eq=False, slots=True)
class Guess:
    """It has no link to its parent: a round's guesses would then wait for the garbage collector."""

    path: list[int]  # from the root, ending with this guess's token
    evidence: Evidence = Evidence()
    given_parent: float = 1.0
    chance: float = 1.0  # that the whole path is kept
    children: "dict[int, Guess]" = field(default_factory=dict)
    matches: dict[int, int] | None = None  # what lookup expects next, once it has been asked
    is_read: bool = False  # by the model

    def child(self, token: int) -> "Guess":
        if token not in self.children:
            self.children[token] = Guess([*self.path, token], given_parent=0.0, chance=0.0)
        return self.children[token]


class _LastRound:
    root: Guess | None = None
    length = 0


class Guesses:
    def __init__(self, sequence: TokenSequence, order: Order, calibration: Calibration) -> None:
        self.root = Guess([])
        self._order, self._calibration = order, calibration
        self._index = sequence.derived(SuffixIndex)
        self._index.update(sequence.tokens)
        last = sequence.derived(_LastRound)
        self._learn(last.root, sequence.tokens[last.length :])
        last.root, last.length = self.root, len(sequence.tokens)

    def likeliest(self, count: int, root: Guess | None = None) -> list[Guess]:
        """The best guesses below `root`, with their chances given it. Parents come first."""
        return list(itertools.islice(self._best_first(root or self.root), count))

    def _best_first(self, root: Guess) -> Iterator[Guess]:
        """Lookup extends the guesses on the way."""
        root.chance = 1.0
        queue, count = [(-1.0, 0, root)], 0
        while queue:
            _, _, guess = heapq.heappop(queue)
            if guess is not root:
                yield guess
            if not self.can_extend(guess):
                continue
            if guess.matches is None and guess.chance > _WORTH_A_LOOKUP:
                self.add_children(guess)
            for child in guess.children.values():
                child.chance = guess.chance * child.given_parent
                if child.chance > _NEGLIGIBLE:
                    count += 1
                    heapq.heappush(queue, (-child.chance, count, child))

    def can_extend(self, guess: Guess) -> bool:
        has_ended = bool(guess.path) and guess.path[-1] in self._order.decoding.end_tokens
        return len(guess.path) < self._order.depth and not has_ended

    def add_children(
        self, guess: Guess, tokens: Sequence[int] = (), scores: Sequence[float] = ()
    ) -> None:
        """Guess what follows `guess`, from lookup and, if given, the model's best tokens."""
        if guess.matches is None:
            guess.matches = self._index.continuations(guess.path)
        matches = guess.matches
        ranked = zip(tokens, scores, strict=True)
        weights = {
            token: math.exp(score - scores[0]) for token, score in ranked if score > -math.inf
        }
        total, (longest, second, *_) = sum(weights.values()), (*matches.values(), 0, 0)
        for token in weights | matches:
            match, weight = matches.get(token, 0), weights.get(token, 0)
            if not match and weight < _FAR_BEHIND:
                continue
            rival = second if match == longest else longest
            if weights:
                evidence = model_evidence(weight / total, token == tokens[0], match, rival)
            else:
                evidence = lookup_evidence(match, rival)
            child = guess.child(token)
            child.evidence, child.given_parent = evidence, self._calibration.chance(evidence)

        excess = max(1.0, sum(child.given_parent for child in guess.children.values()))
        for child in guess.children.values():
            child.given_parent /= excess
            child.chance = guess.chance * child.given_parent

    def _learn(self, guess: Guess | None, output: list[int]) -> None:
        for token in output:
            if guess is None:
                return
            for guessed, child in guess.children.items():
                self._calibration.learn(child.evidence, guessed == token)
            guess = guess.children.get(token)


def worth_sending(ranked: list[Guess], order: Order) -> list[Guess]:
    return ranked[: order.best_size(guess.chance for guess in ranked)[0]]


def to_proposal(chosen: Sequence[Guess]) -> v1.Proposal:
    """Depth first, likeliest first, so that the path most often kept need not move in the cache."""
    rank = {guess: place for place, guess in enumerate(chosen)}
    proposal = v1.Proposal()

    def visit(guess: Guess, parent: int) -> None:
        node = len(proposal.tokens)
        proposal.tokens.append(guess.path[-1])
        proposal.parents.append(parent)
        proposal.probabilities.append(guess.given_parent)
        for child in sorted(rank.keys() & guess.children.values(), key=rank.__getitem__):
            visit(child, node)

    for guess in chosen:
        if len(guess.path) == len(chosen[0].path):  # parents come first, so that is the top level
            visit(guess, ROOT)
    return proposal
