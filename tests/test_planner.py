"""The real planner and proposer, against simulated models with the costs of real machines."""

import functools
import math
import random
from dataclasses import dataclass

import numpy as np
import pytest

from draft_service.order import read_order
from draft_service.proposer import Proposer
from orchestrator.planner import Planner
from specserve import v1
from specserve.engine.pages import PagePool
from specserve.engine.query import Answer
from specserve.engine.sequence import CachedSequence
from specserve.tree import Tree


@dataclass(frozen=True)
class Machine:
    verify_ms: object  # of the rows in a pass
    step_ms: float
    trip_ms: float
    steps_ahead: int = 1


STEPPED = Machine(lambda rows: 20 + 107 * math.ceil(rows / 6) + rows, 6, 1)  # 6 rows, then 12
SMOOTH = Machine(lambda rows: max(45 + 0.6 * rows, 3.6 * rows), 2.4, 1)
GPU = Machine(
    lambda rows: 5.5 + 0.2 * math.ceil(rows / 16) + max(0, rows - 192) * 0.03, 1.0, 0.5, 32
)
FAR_DRAFT = Machine(GPU.verify_ms, 1.0, 40, 32)


@functools.cache
def position(last_token, useless):
    """The draft's candidates after a token, their scores, and the target's pick."""
    rng = random.Random(last_token)
    *candidates, unforeseen = rng.sample(range(10**9), 9)
    first = rng.betavariate(1.4, 0.5)
    weights = [first, *((1 - first) * 0.45 * 0.55**rank for rank in range(7))]
    pick = rng.choices([*candidates, unforeseen], [*weights, max(0, 1 - sum(weights))])[0]
    ranked = sorted(zip(np.log(np.array(weights) + 1e-9), candidates, strict=True), reverse=True)
    return (
        [token for _, token in ranked],
        [score for score, _ in ranked],
        unforeseen if useless else pick,
    )


class Simulation:
    def __init__(self, machine, load=1, useless=False, noise=0.0):
        self.machine, self.load, self.useless, self.noise = machine, load, useless, noise
        self.planner, self.proposer = Planner(), Proposer(machine.steps_ahead)
        self.sequence = CachedSequence(PagePool(1, 10**9), lambda *_: None, b"")
        self.tokens, self.rng, self.sizes = [1], random.Random(0), []

    def speedup(self, count=2500, gamma=None):
        start, elapsed = len(self.tokens), 0.0
        while len(self.tokens) - start < count:
            elapsed += self._round(gamma)
        plain_ms = self.machine.verify_ms(self.load) + 1
        return (len(self.tokens) - start) * plain_ms / elapsed

    def _round(self, gamma):
        prices = None if gamma else self.planner.plan(self.load, 0, 1000)
        tree, draft_ms = self._propose(gamma, prices) if gamma or prices else (Tree(), 0.0)
        new = [position(self.tokens[-1], self.useless)[2]]
        while len(tree.follow(new)) == len(new):
            new.append(position(new[-1], self.useless)[2])
        self.tokens += new
        self.sizes.append(len(tree))

        rows = self.load * (len(tree) + 1)
        true_ms = self.machine.verify_ms(rows)
        seen_ms = true_ms * (1 + self.noise * self.rng.expovariate(1))
        report = v1.Pass(rows=rows, model_ms=seen_ms)
        self.planner.observe_verify(
            v1.VerifyResponse(last_pass=report, total_ms=seen_ms), seen_ms + 1
        )
        if prices:
            self.planner.observe_speculation(self.load, len(tree), len(new), draft_ms)
        else:
            self.planner.observe_plain(self.load)
        return draft_ms + true_ms + 1

    def _propose(self, gamma, prices):
        sequence = self.sequence
        sequence.extend(self.tokens[len(sequence.tokens) :])
        request = v1.ProposeRequest(gamma=gamma or 32, prices=prices)
        program = self.proposer.propose(sequence, read_order(request, 10**9, 10**9))
        answer, elapsed = None, self.machine.trip_ms
        try:
            while True:
                query, answer = program.send(answer), Answer()
                read = [sequence.tokens[-1], *sequence.tree.tokens][-query.rows :]
                for row in range(query.rows + query.further_steps):
                    if row >= query.rows:
                        sequence.tree.add(answer.tokens[-1][0], len(sequence.tree) - 1)
                        read.append(answer.tokens[-1][0])
                    tokens, scores, _ = position(read[row], self.useless)
                    answer.tokens.append(tokens)
                    answer.scores.append(scores)
                    answer.probabilities.append([0] * len(tokens))
                steps = 1 + query.further_steps
                row_cost = 0.09 if self.machine.steps_ahead == 1 else 0.003
                ms = steps * self.machine.step_ms * (1 + row_cost * (self.load * query.rows - 1))
                answer.last_pass = v1.Pass(rows=query.rows, sequences=1, steps=steps, model_ms=ms)
                elapsed += ms
        except StopIteration as finished:
            return Tree(finished.value.proposal.tokens, finished.value.proposal.parents), elapsed


@pytest.mark.parametrize("noise", [0, 0.15])
@pytest.mark.parametrize(
    ("machine", "load", "margin"),
    [(STEPPED, 1, 1.0), (SMOOTH, 1, 1.1), (SMOOTH, 4, 1.0), (GPU, 1, 1.1), (GPU, 16, 1.0)],
)
def test_planning_beats_the_best_fixed_gamma(machine, load, margin, noise):
    best_fixed = max(
        Simulation(machine, load).speedup(gamma=gamma) for gamma in (1, 2, 3, 4, 5, 7, 11)
    )
    assert Simulation(machine, load, noise=noise).speedup() > margin * best_fixed


def test_proposals_fill_a_step_of_the_cost():
    simulation = Simulation(STEPPED)
    simulation.speedup()
    settled = simulation.sizes[100:]
    assert settled.count(5) > 0.7 * len(settled)


@pytest.mark.parametrize("noise", [0, 0.15])
@pytest.mark.parametrize(
    "settings",
    [
        {"machine": SMOOTH, "useless": True},
        {"machine": STEPPED, "useless": True},
        {"machine": GPU, "useless": True},
        {"machine": SMOOTH, "load": 32},
        {"machine": STEPPED, "load": 12},
        {"machine": GPU, "load": 256},
        {"machine": FAR_DRAFT},
    ],
)
def test_speculation_that_does_not_pay_costs_under_five_percent(settings, noise):
    assert Simulation(**settings, noise=noise).speedup(count=1000) > 0.95


def test_under_load_only_a_few_requests_try_speculation_at_once():
    planner = Simulation(SMOOTH, load=32).planner
    for rows in (32, 64):
        report = v1.Pass(rows=rows, model_ms=80 + 1.5 * rows)
        planner.observe_verify(v1.VerifyResponse(last_pass=report), 0)
    for _ in range(20):
        planner.observe_speculation(32, nodes=1, tokens=1, draft_ms=10)
    while planner.plan(32, unread=0, remaining=100) is None:
        planner.observe_plain(32)
    assert [planner.plan(32, unread=0, remaining=100) for _ in range(31)] == [None] * 31


def test_speculation_comes_back_when_it_pays_again():
    simulation = Simulation(SMOOTH, useless=True)
    simulation.speedup(count=1000)
    simulation.useless = False
    simulation.speedup(count=600)
    assert simulation.speedup(count=600) > 2
