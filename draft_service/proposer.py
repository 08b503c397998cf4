"""Proposes with a model: a tree grown while it pays, a chain, or trees for the round after next."""

import dataclasses
import heapq
import itertools
import math
import time

from draft_service.calibration import Calibration
from draft_service.guesses import Guess, Guesses, to_proposal, worth_sending
from draft_service.order import Order
from specserve import limits, v1
from specserve.decoding import COUPLED
from specserve.engine.query import Answer, Program, Query
from specserve.engine.sequence import CachedSequence
from specserve.noise import Stream
from specserve.tree import ROOT, Tree

_CANDIDATES = 8  # of the model's best tokens, at each guess that it reads
_MAX_WIDTH = 8  # guesses read in one step
_SECOND_CHOICE = 0.6  # what the model's other choices get of the chance that its first leaves
_ROW_COST = 0.09  # of one more row in a step, as a share of the step
_OUTCOMES = 10  # of a pending round, that get a proposal


class Proposer:
    """What one draft replica has learnt. Each call is served by a `_Drafting`."""

    def __init__(self, steps_ahead: int) -> None:
        self.calibration = Calibration()
        self.steps_ahead = steps_ahead
        self._step_ms = 0.0
        self._crowd = 1.0  # the most sessions in a recent step

    def propose(self, sequence: CachedSequence, order: Order) -> Program[v1.ProposeResponse]:
        drafting = _Drafting(self, sequence, order)
        if order.depth == 0:
            yield from drafting.ask(Query(order.decoding))
        elif order.pending is not None:
            yield from drafting.work_ahead(order.pending)
        elif order.is_planned and order.decoding.rule == COUPLED:
            yield from drafting.grow_tree()
        else:
            yield from drafting.draw_chain()
        return drafting.response

    def step_ms(self, rows: float) -> float:
        return self._step_ms * (1 + _ROW_COST * (rows - 1))

    def observe(self, report: v1.Pass) -> None:
        rows = report.rows / report.sequences
        if rows > _MAX_WIDTH:  # a prompt was in the pass
            return
        ms = (report.model_ms + report.sampling_ms) / report.steps / (1 + _ROW_COST * (rows - 1))
        # Requests are verified together, so those that take a step pay for those that wait for it.
        self._crowd = max(report.sequences, 0.95 * self._crowd)
        ms *= self._crowd / report.sequences
        self._step_ms += 0.1 * (min(ms, 2 * self._step_ms) - self._step_ms) if self._step_ms else ms


class _Drafting:
    def __init__(self, proposer: Proposer, sequence: CachedSequence, order: Order) -> None:
        self.response = v1.ProposeResponse()
        self._proposer, self._sequence, self._order = proposer, sequence, order
        self._guesses = Guesses(sequence, order, proposer.calibration)
        self._first_choice = proposer.calibration.first_choice
        self._started = time.perf_counter()

    def ask(self, query: Query) -> Program[Answer]:
        answer = yield query
        self.response.steps += answer.last_pass.steps
        self._proposer.observe(answer.last_pass)
        return answer

    def grow_tree(self) -> Program[None]:
        """Each step, the model reads the likeliest guesses that it has not read, and guesses on."""
        guesses, order = self._guesses, self._order
        further = self._further_steps(order.depth)
        # What lookup expects can be read in the first step too.
        reading = [
            guesses.root,
            *([] if further else self._worth_reading(guesses.likeliest(_MAX_WIDTH))),
        ]
        while True:
            yield from self._read(reading, further)
            ranked = guesses.likeliest(len(order.node_prices))
            reading = [] if further else self._worth_reading(ranked)
            if not reading or self._gain(ranked, reading) <= self._step_price(len(reading)):
                self.response.proposal.CopyFrom(to_proposal(worth_sending(ranked, order)))
                return

    def work_ahead(self, pending: Tree) -> Program[None]:
        """A round ends with a token that was not proposed. Draft on from the likeliest of those.

        The shared noise lets the draft guess at that token just as it guesses at any other.
        """
        guesses, order, proposed = self._guesses, self._order, [self._guesses.root]
        for token, parent in zip(pending.tokens, pending.parents, strict=True):
            proposed.append(proposed[parent + 1].child(token))
        yield from self._read(proposed)
        endings = (child for guess in proposed for child in guess.children.values())
        endings = (guess for guess in endings if guess.node is None and guesses.can_extend(guess))
        outcomes = heapq.nlargest(_OUTCOMES, endings, key=lambda guess: guess.chance)
        weights = [
            math.sqrt(outcome.chance) for outcome in outcomes
        ]  # a hit needs some depth to count

        reading = outcomes[: self._room()]
        while (
            reading and self._elapsed_ms() + self._proposer.step_ms(len(reading)) < order.budget_ms
        ):
            yield from self._read(reading)
            unread = [
                (weight * guess.chance, guess)
                for weight, outcome in zip(weights, outcomes, strict=True)
                for guess in self._worth_reading(guesses.likeliest(_MAX_WIDTH, outcome))
            ]
            best = heapq.nlargest(min(_OUTCOMES, self._room()), unread, key=lambda pair: pair[0])
            reading = [guess for _, guess in best]
        for outcome in outcomes:
            chosen = worth_sending(guesses.likeliest(len(order.node_prices), outcome), order)
            self.response.branches.add(outcome=outcome.path, proposal=to_proposal(chosen))

    def draw_chain(self) -> Program[None]:
        """Whatever is drawn is sent: under p/q, dropping a token for its q would bias the text."""
        order, decoding, proposal = self._order, self._order.decoding, self.response.proposal
        query, guess, sends_q = Query(decoding, candidates=_CANDIDATES), self._guesses.root, False
        if decoding.rule != COUPLED:
            top_k = min(decoding.top_k or limits.MAX_SUPPORT, limits.MAX_SUPPORT - 1)
            count, sends_q = limits.MAX_SUPPORT if decoding.temperature else _CANDIDATES, True
            query = Query(dataclasses.replace(decoding, top_k=top_k), 1, count, Stream.DRAFT)

        while True:
            further = self._further_steps(order.depth - len(guess.path))
            answer = yield from self.ask(dataclasses.replace(query, further_steps=further))
            for tokens, scores, q in zip(
                answer.tokens, answer.scores, answer.probabilities, strict=True
            ):
                if scores[0] == -math.inf or (sends_q and q[-1] > 0):
                    return  # ties made q too wide to send, whichever token was drawn
                self._guesses.add_children(guess, tokens[:_CANDIDATES], scores[:_CANDIDATES])
                proposal.parents.append(len(guess.path) - 1)
                guess = guess.child(tokens[0])
                proposal.tokens.append(tokens[0])
                proposal.probabilities.append(q[0] if sends_q else guess.given_parent)
                if sends_q:
                    support = {
                        token: value for token, value in zip(tokens, q, strict=True) if value
                    }
                    proposal.distributions.add(tokens=support, probabilities=support.values())
            if not self._chain_goes_on(len(guess.path), guess.chance):
                return
            self._sequence.tree.add(guess.path[-1], len(guess.path) - 2)

    def _read(self, reading: list[Guess], further: int = 0) -> Program[None]:
        """One step of the model, and `further` more along its first choices."""
        for guess in reading:
            parent = guess.parent.node if guess.parent else None
            guess.node = ROOT if parent is None else self._sequence.tree.add(guess.path[-1], parent)
        query = Query(self._order.decoding, len(reading), _CANDIDATES, further_steps=further)
        answer = yield from self.ask(query)
        for row, (tokens, scores) in enumerate(zip(answer.tokens, answer.scores, strict=True)):
            self._guesses.add_children(reading[row], tokens, scores)
            if row < further:
                reading.append(reading[row].child(tokens[0]))

    def _worth_reading(self, ranked: list[Guess]) -> list[Guess]:
        """The unread guesses whose best child would be sent, and would pay for its row here."""
        sent = len(worth_sending(ranked, self._order))
        prices = [0.0, *self._order.node_prices, math.inf]
        to_enter = min(prices[sent + 1] - prices[sent], ranked[sent - 1].chance if sent else 1)
        needed = (to_enter + _ROW_COST * self._step_price(1)) / self._first_choice
        unread = (guess for guess in ranked if guess.node is None and guess.chance > needed)
        return [
            *itertools.islice(
                filter(self._guesses.can_extend, unread), min(_MAX_WIDTH, self._room())
            )
        ]

    def _gain(self, ranked: list[Guess], reading: list[Guess]) -> float:
        """The tokens that the proposal would gain if the model did as usual at `reading`."""
        chances, first = [guess.chance for guess in ranked], self._first_choice
        _, before = self._order.best_size(chances)
        for guess in reading:
            known = sum(child.given_parent for child in guess.children.values())  # by lookup
            unknown = guess.chance * (1 - known)
            chances += (unknown * first, unknown * (1 - first) * _SECOND_CHOICE)
        return self._order.best_size(sorted(chances, reverse=True))[1] - before

    def _chain_goes_on(self, length: int, chance: float) -> bool:
        """Whether a chain that is kept with this chance should have one more token."""
        order, prices = self._order, self._order.node_prices
        if length >= order.depth or not order.is_planned:
            return length < order.depth
        cost = self._step_price(1) + prices[length] - prices[length - 1]
        return chance * self._first_choice > cost

    def _further_steps(self, depth: int) -> int:
        """Steps to take beyond the next without looking at results, at most `depth` in all."""
        steps, most = 1, min(depth, self._proposer.steps_ahead)
        if not self._order.decoding.follows_history:
            while steps < most and self._chain_goes_on(steps, self._first_choice**steps):
                steps += 1
        return steps - 1

    def _step_price(self, rows: int) -> float:
        return self._order.millisecond_price * self._proposer.step_ms(rows)

    def _room(self) -> int:
        return limits.MAX_TREE_NODES - len(self._sequence.tree)

    def _elapsed_ms(self) -> float:
        return (time.perf_counter() - self._started) * 1000
