"""The real loop, planner and draft trees, on simulated models and clocks.

The GPU's costs are assumptions.
"""

import asyncio
import functools
import math
import random
from dataclasses import dataclass
from types import SimpleNamespace
from unittest import mock

import numpy as np
from prometheus_client import CollectorRegistry

from draft_service.proposers.model import ModelProposer
from draft_service.service import DraftService
from draft_service.trees.tables import open_tables
from orchestrator.fleet.draft_model import Fit, Kind
from orchestrator.fleet.replica import Replica
from orchestrator.metrics import Metrics
from orchestrator.profiling import Trace
from orchestrator.request import Request
from orchestrator.speculation.loop import Loop
from orchestrator.speculation.stream import Stream
from orchestrator.speculation.surroundings import Surroundings
from specserve import v1
from specserve.engine.job import Job
from specserve.engine.sampling.sampler import Samples
from specserve.engine.scheduler import Spans
from specserve.engine.sessions import Sessions
from specserve.protocol import proposals
from specserve.protocol.decoding import read_decoding

VERIFY_TRIP_MS = 1
CHUNK_ROWS = 128
VOCABULARY = 10**9


@dataclass(frozen=True)
class Machine:
    verify_ms: object  # of the rows in a pass
    step_ms: float
    row_cost: float  # of one more row in the draft's step, as a share of the step
    trip_ms: float
    is_shared: bool = True  # the two models take turns on the same processors


def gpu_ms(rows):
    return 5.5 + 0.2 * math.ceil(rows / 16) + max(0, rows - 192) * 0.03


STEPPED = Machine(lambda rows: 20 + 107 * math.ceil(rows / 6) + rows, 6, 0.2, 1)  # 6 rows, then 12
SMOOTH = Machine(lambda rows: max(45 + 0.6 * rows, 3.6 * rows), 2.4, 0.1, 1)
CROWDED = Machine(lambda rows: max(36 + 0.6 * rows, 25 + 3.6 * rows), 2.7, 0.13, 1)  # Zen 5
QUANTISED = Machine(lambda rows: max(44 + 6 * rows, 12 + 14 * rows), 6.5, 0.25, 1.5)  # Zen 3
# Each row reads 8 of 128 experts, which cost as much as all else in a pass of one.
EXPERTS = Machine(lambda rows: max(60 + 960 * (1 - (15 / 16) ** rows), 30 * rows), 6, 0.2, 1)
GPU = Machine(gpu_ms, 1.0, 0.003, 0.5, is_shared=False)
ONE_GPU = Machine(gpu_ms, 1.0, 0.003, 0.5)
FAR_DRAFT = Machine(gpu_ms, 1.0, 0.003, 40, is_shared=False)


@functools.cache
def position(last_token):
    """The draft's candidates after a token, their scores, and two picks: likely, and unforeseen."""
    rng = random.Random(last_token)
    *candidates, unforeseen = rng.sample(range(VOCABULARY), 9)
    first = rng.betavariate(1.4, 0.5)
    weights = [first, *((1 - first) * 0.45 * 0.55**rank for rank in range(7))]
    pick = rng.choices([*candidates, unforeseen], [*weights, max(0, 1 - sum(weights))])[0]
    scores = (math.log(weight + 1e-9) for weight in weights)
    scores, tokens = zip(*sorted(zip(scores, candidates, strict=True), reverse=True), strict=True)
    return tokens, scores, (pick, unforeseen)


class Clock:
    ms = once_ms = 0.0

    def perf_counter(self):
        now, self.once_ms = self.ms + self.once_ms, 0.0
        return now / 1000

    monotonic = perf_counter


class Proposer(ModelProposer):
    def __init__(self, machine):
        self.machine, self.clock, self.sessions = machine, Clock(), Sessions(2**14, None)
        self.ops = SimpleNamespace(fixed_rows=128 if machine.verify_ms is gpu_ms else 6)
        self._row_ms = self._step_ms = 0.0

    def update(self, job):
        self.sessions.update(job)

    def schedule(self, job, room, outputs):
        records = self.sessions.records[job.slots]
        rows = records["length"] + records["nodes"] - records["computed"]
        return Spans(np.arange(job.size), job.slots.copy(), rows, outputs)

    def run(self, job, spans, count):
        last, records = [], self.sessions.records
        for slot, outputs in zip(spans.slots, spans.outputs, strict=True):
            record = records[slot]
            tokens = [
                self.sessions.tokens[slot, record["length"] - 1],
                *record["tree"][: record["nodes"]],
            ]
            last += map(int, tokens[len(tokens) - outputs :])
        records["computed"][spans.slots] += spans.rows
        rows, backlog = spans.rows.sum(), spans.rows - spans.outputs
        ms = self.machine.step_ms * (1 + self.machine.row_cost * (rows - 1))
        self.clock.ms += ms
        prefill = backlog[(backlog > 8) | (spans.outputs == 0)].sum()
        job.passes.append((0, v1.Pass(rows=rows, model_ms=ms, prefill_rows=prefill)))
        tokens = np.array([position(token)[0] for token in last], np.int64).reshape(-1, 8)
        scores = np.array([position(token)[1] for token in last], np.float32).reshape(-1, 8)
        return Samples(tokens, scores, scores, None, None)


class Simulation:
    def __init__(self, machine, useless=False, noise=0.0, seed=0, cached=False):
        """With `cached`, the target has computed the prompts before, and the draft has not."""
        self.machine, self.useless, self.noise, self.cached = machine, useless, noise, cached
        self.rng, self.clock, self.sizes, self._held = random.Random(seed), Clock(), [], {}
        self.misses = range(0)  # the rounds in which the draft is useless all the same
        self.stall_ms = 0  # of the draft's next answer
        self._draft = object.__new__(DraftService)
        self._draft.proposer = proposer = Proposer(machine)
        self._draft.sessions, self._draft.tables = proposer.sessions, open_tables(proposer.sessions)

        target = self._replica("Target", "one", self._verify, v1.VerifyBatchRequest)
        where = "one" if machine.is_shared else "two"
        draft = self._replica("Draft", where, self._propose, v1.ProposeBatchRequest)
        fleet = SimpleNamespace(drafts_for=lambda *_: [draft], check_open=lambda: None)
        self._registry = CollectorRegistry()
        around = Surroundings(fleet, Metrics(self._registry), Trace(None))
        self.loop = Loop(target, SimpleNamespace(fingerprint=""), around)
        self.loop.planner.should_split = lambda *_: False  # one clock cannot show an overlap

    def speedup(self, load=1, length=2500, prompt=1, requests=None, gamma=None, certain=False):
        """Over plain decoding. `load` clients start at once, and send `requests` between them."""
        work = (load, length, prompt, requests or load, certain)
        return _plain_ms(self.machine, self.cached, *work) / self.time(*work, gamma)

    def time(self, load, length, prompt, requests, certain, gamma):
        decoding = v1.Decoding(prompt_length=prompt, end_token_ids=[] if certain else [0])
        settings = (length, [], gamma, None, False, read_decoding(decoding, VOCABULARY), decoding)
        opening = v1.Opening(decoding=decoding, is_planned=gamma is None)
        numbers, started = iter(range(requests)), self.clock.ms

        async def client():
            for _ in numbers:
                request = Request(self.rng.sample(range(VOCABULARY), prompt), *settings)
                stream = Stream(request, None, opening)

                def add(*_, stream=stream):
                    is_last = len(stream.tokens) >= stream.final_length
                    return SimpleNamespace(finish_reason=is_last, token_ids=())

                stream.output = SimpleNamespace(
                    add=add, transcript=SimpleNamespace(new_decoding=None)
                )
                self.loop.join(stream)
                while not (await stream.get()).finish_reason:
                    pass

        async def clients():
            await asyncio.gather(*(client() for _ in range(load)))

        with (
            mock.patch("orchestrator.speculation.drafting.time", self.clock),
            mock.patch("orchestrator.fleet.sessions.time", self.clock),
            mock.patch("draft_service.proposers.model.time", self._draft.proposer.clock),
        ):
            asyncio.run(clients())
        assert not self._registry.get_sample_value(
            "specserve_failovers_total", {"service": "draft"}
        )
        return self.clock.ms - started

    def _replica(self, service, hardware, serve, kind):
        async def call_batch(request, timeout):
            if service == "Target":
                await asyncio.sleep(0)
            return serve(request)

        with mock.patch("orchestrator.fleet.replica.Link"):
            replica = Replica(service, "", "", None)
        replica.link = SimpleNamespace(call_batch=call_batch, takes_batches=True, new_batch=kind)
        replica.info = v1.ModelInfoResponse(hardware_id=hardware, context_length=2**14)
        if service == "Draft":
            replica.model = SimpleNamespace(fit=lambda _: Fit(Kind.MODEL))
        return replica

    def _verify(self, request):
        batch, response, tokens = (
            request.batch,
            v1.VerifyBatchResponse(),
            iter(request.batch.tokens),
        )
        rows = prefill = 0
        response.steps = steps = 1 if request.proposals.tokens else max(1, request.steps)
        given, useless = proposals.unpack(request.proposals), self.useless
        useless |= len(self.sizes) in self.misses
        for session, keep, count, proposal in zip(
            batch.sessions, batch.keeps, batch.counts, given, strict=True
        ):
            *_, self._held[session] = self._held.get(session), *(next(tokens) for _ in range(count))
            lasts = (self._held[session], *proposal.tokens)
            response.corrections.extend(position(token)[2][useless] for token in lasts)
            for _ in range(steps - 1):
                response.corrections.append(position(response.corrections[-1])[2][useless])
            response.cached_tokens.append(0)
            rows, prefill = rows + len(lasts), prefill + (0 if keep or self.cached else count - 1)
            self.sizes += [len(proposal.tokens)] * steps
        chunks = [CHUNK_ROWS] * ((prefill - 1) // CHUNK_ROWS)
        passes = [(chunk, chunk) for chunk in chunks]
        passes += [(rows + prefill - sum(chunks), prefill - sum(chunks))] * bool(rows)
        for size, chunk in passes + [(rows, 0)] * (steps - 1):
            self.clock.ms += (ms := self.machine.verify_ms(size))
            seen_ms = ms * (1 + (self.noise + 1e-4) * self.rng.expovariate(1))
            response.outcome.passes.add(
                rows=size, sequences=len(given), model_ms=seen_ms, prefill_rows=chunk
            )
            response.outcome.total_ms += ms
        self.clock.ms += VERIFY_TRIP_MS * bool(given)
        return response

    def _propose(self, request):
        call, clock = self._draft._call(None, request, None), self._draft.proposer.clock
        call.arrived, started = clock.perf_counter(), clock.ms
        (response,) = self._draft.serve(Job([call]))
        response.outcome.total_ms = ms = clock.ms - started
        is_waited_for = any(request.gammas) and not request.HasField("pending")
        if is_waited_for or (self.machine.is_shared and request.gammas):
            self.clock.ms, self.stall_ms = (
                self.clock.ms + ms + self.machine.trip_ms + self.stall_ms,
                0,
            )
        else:  # only the caller sees this time pass, since the target works meanwhile
            self.clock.once_ms = ms + self.machine.trip_ms
        return response


@functools.cache
def _plain_ms(machine, cached, *work):
    return Simulation(machine, cached=cached).time(*work, gamma=0)
