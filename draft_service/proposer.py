"""Proposes with a model: a tree grown while it pays, or a chain."""

import dataclasses
import itertools
import math

from draft_service.calibration import Calibration
from draft_service.guesses import Guess, Guesses, to_proposal
from draft_service.order import Order
from specserve import limits, v1
from specserve.decoding import COUPLED
from specserve.engine.query import Answer, Program, Query
from specserve.engine.sequence import CachedSequence
from specserve.noise import Stream
from specserve.tree import ROOT

_CANDIDATES = 6  # of the model's best tokens, at each guess that it reads
_MAX_WIDTH = 8  # guesses read in one step
_SECOND_CHOICE = 0.4  # how often the model's second choice is right when its first is not
_ROW_COST = 0.09  # of one more row in a step, as a share of the step


class Proposer:
    def __init__(self, steps_ahead: int) -> None:
        self.calibration = Calibration()
        self._steps_ahead = steps_ahead
        self._step_ms = 0.0

    def propose(self, sequence: CachedSequence, order: Order) -> Program[v1.Proposal]:
        guesses = Guesses(sequence, order, self.calibration)
        if order.depth == 0:
            yield Query(order.decoding)
            return v1.Proposal()
        if order.is_planned and order.decoding.rule == COUPLED:
            return (yield from self._grow_tree(sequence, order, guesses))
        return (yield from self._draw_chain(sequence, order, guesses))

    def _grow_tree(
        self, sequence: CachedSequence, order: Order, guesses: Guesses
    ) -> Program[v1.Proposal]:
        """Each step, the model reads the likeliest guesses that it has not read, and guesses on."""
        tree, size = sequence.tree, len(order.node_prices)
        further = self._further_steps(order, order.depth)
        reading = [guesses.root]
        if not further:  # what lookup expects can be read in the same step
            ranked = list(itertools.islice(guesses.likeliest(), _MAX_WIDTH))
            reading += self._worth_reading(ranked, order, guesses)
        while reading:
            for guess in reading:
                parent = guess.parent.node if guess.parent else None
                guess.node = ROOT if parent is None else tree.add(guess.path[-1], parent)
            answer = yield Query(order.decoding, len(reading), _CANDIDATES, further_steps=further)
            self._time(answer)
            for row, (tokens, scores) in enumerate(zip(answer.tokens, answer.scores, strict=True)):
                guesses.add_children(reading[row], tokens, scores)
                if row < further:
                    reading.append(reading[row].children[tokens[0]])

            ranked = list(itertools.islice(guesses.likeliest(), size))
            reading = [] if further else self._worth_reading(ranked, order, guesses)
            del reading[limits.MAX_TREE_NODES - len(tree) :]
            if self._gain(ranked, reading, order) <= self._step_price(order, len(reading)):
                reading = []
        return to_proposal(ranked[: order.best_size(guess.chance for guess in ranked)[0]])

    def _worth_reading(self, ranked: list[Guess], order: Order, guesses: Guesses) -> list[Guess]:
        """The unread guesses whose best child would be sent, and would pay for its row here."""
        sent, _ = order.best_size(guess.chance for guess in ranked)
        prices = [0.0, *order.node_prices, math.inf]
        to_enter = min(prices[sent + 1] - prices[sent], ranked[sent - 1].chance if sent else 1)
        needed = (to_enter + _ROW_COST * self._step_price(order, 1)) / self.calibration.first_choice
        unread = (
            g for g in ranked if g.node is None and g.chance > needed and guesses.can_extend(g)
        )
        return list(itertools.islice(unread, _MAX_WIDTH))

    def _gain(self, ranked: list[Guess], reading: list[Guess], order: Order) -> float:
        """The tokens that the proposal would gain if the model did as usual at `reading`."""
        chances = [guess.chance for guess in ranked]
        _, before = order.best_size(chances)
        first = self.calibration.first_choice
        for guess in reading:
            known = sum(child.given_parent for child in guess.children.values())  # by lookup
            unknown = guess.chance * (1 - known)
            chances += (unknown * first, unknown * (1 - first) * _SECOND_CHOICE)
        return order.best_size(sorted(chances, reverse=True))[1] - before

    def _draw_chain(
        self, sequence: CachedSequence, order: Order, guesses: Guesses
    ) -> Program[v1.Proposal]:
        """Whatever is drawn is sent: under p/q, dropping a token for its q would bias the output."""
        decoding, proposal, guess = order.decoding, v1.Proposal(), guesses.root
        query = Query(decoding, candidates=_CANDIDATES)
        if decoding.rule != COUPLED:
            top_k = min(decoding.top_k or limits.MAX_SUPPORT, limits.MAX_SUPPORT - 1)
            truncated = dataclasses.replace(decoding, top_k=top_k)
            count = limits.MAX_SUPPORT if decoding.temperature else _CANDIDATES
            query = Query(truncated, candidates=count, stream=Stream.DRAFT)

        chances: list[float] = []
        while True:
            further = self._further_steps(order, order.depth - len(chances))
            answer = yield dataclasses.replace(query, further_steps=further)
            self._time(answer)
            for tokens, scores, q in zip(
                answer.tokens, answer.scores, answer.probabilities, strict=True
            ):
                if scores[0] == -math.inf or (decoding.rule != COUPLED and q[-1] > 0):
                    return proposal  # ties made q too wide to send, whichever token was drawn
                guesses.add_children(guess, tokens[:_CANDIDATES], scores[:_CANDIDATES])
                guess = guess.children[tokens[0]]
                proposal.parents.append(len(chances) - 1)
                proposal.tokens.append(tokens[0])
                proposal.probabilities.append(
                    guess.given_parent if decoding.rule == COUPLED else q[0]
                )
                if decoding.rule != COUPLED:
                    support = sum(value > 0 for value in q)
                    proposal.distributions.add(tokens=tokens[:support], probabilities=q[:support])
                chances.append(guess.chance)
            if len(chances) == order.depth or (
                order.is_planned and not self._chain_pays(chances, order)
            ):
                return proposal
            sequence.tree.add(guess.path[-1], len(chances) - 2)

    def _chain_pays(self, chances: list[float], order: Order) -> bool:
        """Whether one more token is worth a step and a row."""
        length, prices = len(chances), order.node_prices
        cost = self._step_price(order, 1) + prices[length] - prices[length - 1]
        return chances[-1] * self.calibration.first_choice > cost

    def _further_steps(self, order: Order, depth: int) -> int:
        """Steps to take beyond the next without looking at their results, at most `depth` in all."""
        if order.decoding.follows_history:
            return 0
        chances = [self.calibration.first_choice]
        while len(chances) < min(depth, self._steps_ahead):
            if order.is_planned and not self._chain_pays(chances, order):
                break
            chances.append(chances[-1] * self.calibration.first_choice)
        return len(chances) - 1

    def _step_price(self, order: Order, rows: int) -> float:
        return order.millisecond_price * self._step_ms * (1 + _ROW_COST * max(0, rows - 1))

    def _time(self, answer: Answer) -> None:
        report = answer.last_pass
        rows = report.rows / report.sequences
        if rows <= _MAX_WIDTH:  # no prompt was in the pass
            each = (
                (report.model_ms + report.sampling_ms) / report.steps / (1 + _ROW_COST * (rows - 1))
            )
            self._step_ms += (0.1 if self._step_ms else 1) * (each - self._step_ms)
