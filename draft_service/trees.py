"""Drafts trees under the coupled rule: for this round, or ahead for the next.

The model has *read* a guess once it has computed what may follow it.
"""

import heapq
import itertools
import math
import time

from draft_service.guesses import Guess, to_proposal, worth_sending
from draft_service.step_costs import MAX_WIDTH, ROW_COST
from draft_service.steps import CANDIDATES, Steps
from specserve import v1
from specserve.engine.query import Program, Query
from specserve.protocol import limits
from specserve.protocol.tree import ROOT, Tree

_SECOND_CHOICE = 0.6  # what the model's other choices get of the chance that its first leaves
_OUTCOMES = 10  # of a pending round, that get a proposal


def grow_tree(steps: Steps) -> Program[v1.Proposal]:
    """Each step, the model reads the likeliest guesses that it has not read, while that pays."""
    guesses, order = steps.guesses, steps.order
    further, reading = steps.worth_queueing(order.depth), [guesses.root]
    if not further:  # what lookup expects can be read in the first step too
        reading += _worth_reading(steps, guesses.likeliest(MAX_WIDTH))
    while True:
        yield from _read(steps, reading, further)
        ranked = guesses.likeliest(len(order.node_prices))
        reading = [] if further else _worth_reading(steps, ranked)
        if not reading or _gain(steps, ranked, reading) <= steps.price(len(reading)):
            return to_proposal(worth_sending(ranked, order))


def grow_branches(steps: Steps, pending: Tree) -> Program[list[v1.Branch]]:
    """A round ends with a token that was not proposed. Draft on from the likeliest of those.

    The shared noise lets the draft guess at that token just as it guesses at any other.
    """
    guesses, order = steps.guesses, steps.order
    deadline = time.perf_counter() + order.budget_ms / 1000
    proposed = [guesses.root]
    for token, parent in zip(pending.tokens, pending.parents, strict=True):
        proposed.append(proposed[parent + 1].child(token))
    yield from _read(steps, proposed)
    children = (child for guess in proposed for child in guess.children.values())
    endings = (guess for guess in children if not guess.is_read and guesses.can_extend(guess))
    outcomes = heapq.nlargest(_OUTCOMES, endings, key=lambda guess: guess.chance)
    # The root spreads the work, since a hit needs some depth to count.
    weights = {outcome: math.sqrt(outcome.chance) for outcome in outcomes}

    reading = outcomes[: _room(steps)]
    while reading and time.perf_counter() + steps.costs.ms(len(reading)) / 1000 < deadline:
        yield from _read(steps, reading)
        worth = {
            guess: weight * guess.chance
            for outcome, weight in weights.items()
            for guess in _worth_reading(steps, guesses.likeliest(MAX_WIDTH, outcome))
        }
        reading = heapq.nlargest(min(_OUTCOMES, _room(steps)), worth, key=worth.__getitem__)

    branches = []
    for outcome in outcomes:
        chosen = worth_sending(guesses.likeliest(len(order.node_prices), outcome), order)
        branches.append(v1.Branch(outcome=outcome.path, proposal=to_proposal(chosen)))
    return branches


def _read(steps: Steps, reading: list[Guess], further: int = 0) -> Program[None]:
    """One step of the model, and `further` more along its first choices."""
    tree = steps.sequence.tree
    for guess in reading:
        guess.is_read = True
        if guess.path:  # the root is in the sequence already
            tree.add(guess.path[-1], parent=[ROOT, *tree.follow(guess.path[:-1])][-1])
    query = Query(steps.order.decoding, len(reading), CANDIDATES, further_steps=further)
    answer = yield from steps.take(query)
    for row, (tokens, scores) in enumerate(zip(answer.tokens, answer.scores, strict=True)):
        steps.guesses.add_children(reading[row], tokens, scores)
        if row < further:
            reading.append(reading[row].child(tokens[0]))


def _worth_reading(steps: Steps, ranked: list[Guess]) -> list[Guess]:
    """The unread guesses whose best child would be sent, and would pay for its row here."""
    sent = len(worth_sending(ranked, steps.order))
    prices = [0.0, *steps.order.node_prices, math.inf]
    # A new node either pays for one more row, or displaces the weakest.
    to_enter = min(prices[sent + 1] - prices[sent], ranked[sent - 1].chance if sent else 1)
    needed = (to_enter + ROW_COST * steps.price(1)) / steps.first_choice
    unread = (guess for guess in ranked if not guess.is_read and guess.chance > needed)
    most = min(MAX_WIDTH, _room(steps))
    return list(itertools.islice(filter(steps.guesses.can_extend, unread), most))


def _gain(steps: Steps, ranked: list[Guess], reading: list[Guess]) -> float:
    """The tokens that the proposal would gain if the model did as usual at `reading`."""
    chances, first = [guess.chance for guess in ranked], steps.first_choice
    _, before = steps.order.best_size(chances)
    for guess in reading:
        known = sum(child.given_parent for child in guess.children.values())  # by lookup
        unknown = guess.chance * (1 - known)
        chances += (unknown * first, unknown * (1 - first) * _SECOND_CHOICE)
    _, after = steps.order.best_size(sorted(chances, reverse=True))
    return after - before


def _room(steps: Steps) -> int:
    return limits.MAX_TREE_NODES - len(steps.sequence.tree)
