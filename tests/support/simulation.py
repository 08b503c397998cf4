"""The real planner and proposer, against simulated models. The GPU's costs are assumptions."""

import functools
import math
import random
from dataclasses import dataclass

import numpy as np

from draft_service.order import read_order
from draft_service.proposer import Proposer
from orchestrator.speculation.planner import Planner
from specserve import v1
from specserve.engine.cache.pages import PagePool
from specserve.engine.cache.sequence import CachedSequence
from specserve.engine.query import Answer
from specserve.protocol.tree import Tree

VERIFY_TRIP_MS = 1
CHUNK_ROWS = 128


@dataclass(frozen=True)
class Machine:
    verify_ms: object  # of the rows in a pass
    step_ms: float
    row_cost: float  # of one more row in the draft's step, as a share of the step
    trip_ms: float
    steps_ahead: int = 1

    @property
    def is_shared(self):
        """Otherwise the draft reads a prompt while the target does."""
        return self.steps_ahead == 1


def gpu_ms(rows):
    return 5.5 + 0.2 * math.ceil(rows / 16) + max(0, rows - 192) * 0.03


STEPPED = Machine(lambda rows: 20 + 107 * math.ceil(rows / 6) + rows, 6, 0.2, 1)  # 6 rows, then 12
SMOOTH = Machine(lambda rows: max(45 + 0.6 * rows, 3.6 * rows), 2.4, 0.1, 1)
CROWDED = Machine(lambda rows: max(36 + 0.6 * rows, 25 + 3.6 * rows), 2.7, 0.13, 1)  # Zen 5
GPU = Machine(gpu_ms, 1.0, 0.003, 0.5, 32)
FAR_DRAFT = Machine(gpu_ms, 1.0, 0.003, 40, 32)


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


class Stream:
    def __init__(self, first_token, prompt, length):
        self.tokens, self.length = [first_token], length
        self.unread = prompt  # by the draft
        self.sequence = CachedSequence(PagePool(1, 10**9), lambda *_: None, b"")

    @property
    def remaining(self):
        return self.length + 1 - len(self.tokens)


class Simulation:
    """Requests move in step: all wait for the draft, and then share one pass of the target."""

    def __init__(self, machine, useless=False, noise=0.0, seed=0, cached=False):
        """With `cached`, the target has read the prompts before, and the draft has not."""
        self.machine, self.useless, self.noise, self.cached = machine, useless, noise, cached
        self.planner, self.proposer = Planner(), Proposer(machine.steps_ahead)
        self.rng, self.sizes = random.Random(seed), []

    def speedup(self, load=1, length=2500, prompt=0, requests=None, gamma=None):
        """Over plain decoding. `load` clients start at once, and send `requests` between them."""
        work = (load, length, prompt, requests or load)
        plain = Simulation(self.machine, cached=self.cached)
        return plain._time(*work, gamma=0) / self._time(*work, gamma)

    def _time(self, load, length, prompt, requests, gamma):
        streams, elapsed = [], 0.0
        while streams or requests:
            arrivals = min(load - len(streams), requests)
            requests -= arrivals
            rows = arrivals * (1 if self.cached else prompt)
            for start in range(0, rows, CHUNK_ROWS):
                elapsed += self._verify(min(rows - start, CHUNK_ROWS), requests=1)
            unread = prompt * self.machine.is_shared
            streams += [Stream(self.rng.randrange(10**9), unread, length) for _ in range(arrivals)]
            elapsed += self._round(streams, gamma)
            streams = [stream for stream in streams if stream.remaining > 0]
        return elapsed

    def _round(self, streams, gamma):
        load, planner = len(streams), self.planner
        planned = streams if gamma is None else []
        trip_ms = 0 if self.machine.is_shared else self.machine.trip_ms  # seen as it read a prompt
        plans = {s: planner.plan(load, s.unread, s.remaining, trip_ms) for s in planned}
        drafting = [stream for stream in streams if gamma or plans.get(stream)]
        drafts = {s: self._propose(s, gamma, plans.get(s), len(drafting)) for s in drafting}
        row_ms = self.machine.step_ms * self.machine.row_cost
        catch_up_ms = sum(stream.unread * row_ms for stream in drafting)
        verify_ms = self._verify(load + sum(len(tree) for tree, _ in drafts.values()), load)

        for stream in streams:
            tree, draft_ms = drafts.get(stream, (Tree(), 0.0))
            new = [position(stream.tokens[-1], self.useless)[2]]
            while len(tree.follow(new)) == len(new):
                new.append(position(new[-1], self.useless)[2])
            stream.tokens += new
            self.sizes.append(len(tree))
            if plans.get(stream):
                planner.observe_catch_up(stream.unread, catch_up_ms)
                planner.observe_speculation(load, len(tree), len(new), draft_ms)
            elif planned:
                planner.observe_plain(load)
            stream.unread = 0 if stream in drafts else stream.unread + 1
        return catch_up_ms + max((ms for _, ms in drafts.values()), default=0) + verify_ms

    def _verify(self, rows, requests):
        true_ms = self.machine.verify_ms(rows)
        seen_ms = true_ms * (1 + (self.noise + 1e-4) * self.rng.expovariate(1))
        verdict = v1.VerifyResponse(
            last_pass=v1.Pass(rows=rows, model_ms=seen_ms), total_ms=seen_ms
        )
        for _ in range(requests):
            self.planner.observe_verify(verdict, seen_ms + VERIFY_TRIP_MS)
        return true_ms + VERIFY_TRIP_MS

    def _propose(self, stream, gamma, prices, crowd):
        """A proposal and its time, in steps that `crowd` requests share."""
        machine, sequence = self.machine, stream.sequence
        sequence.extend(stream.tokens[len(sequence.tokens) :])
        request = v1.ProposeRequest(gamma=gamma or 32, prices=prices)
        program = self.proposer.propose(sequence, read_order(request, 10**9, 10**9))
        answer, elapsed = None, machine.trip_ms
        try:
            while True:
                query = program.send(answer)
                answer, steps = self._answer(sequence, query), 1 + query.further_steps
                ms = steps * machine.step_ms * (1 + machine.row_cost * (crowd * query.rows - 1))
                answer.last_pass = v1.Pass(rows=query.rows, sequences=1, steps=steps, model_ms=ms)
                elapsed += ms
        except StopIteration as finished:
            return Tree(finished.value.proposal.tokens, finished.value.proposal.parents), elapsed

    def _answer(self, sequence, query):
        answer, read = Answer(), [sequence.tokens[-1], *sequence.tree.tokens][-query.rows :]
        for row in range(query.rows + query.further_steps):
            if row >= query.rows:
                sequence.tree.add(answer.tokens[-1][0], len(sequence.tree) - 1)
                read.append(answer.tokens[-1][0])
            tokens, scores, _ = position(read[row], self.useless)
            answer.tokens.append(tokens)
            answer.scores.append(scores)
            answer.probabilities.append([0] * len(tokens))
        return answer
