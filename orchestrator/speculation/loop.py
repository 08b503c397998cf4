"""The speculation loop of one target. Requests join and leave between its rounds."""

import asyncio
import itertools
import time

from orchestrator.fleet.replica import Replica
from orchestrator.fleet.served_model import ServedModel
from orchestrator.fleet.sessions import Answer, Session
from orchestrator.speculation.drafting import Drafter
from orchestrator.speculation.planner import Drafted, Planner
from orchestrator.speculation.stream import Stream
from orchestrator.speculation.surroundings import Surroundings
from orchestrator.speculation.verdict import Verdict
from orchestrator.speculation.verifying import Verifier
from orchestrator.text.output import Times
from specserve.protocol import noise


class Loop:
    def __init__(
        self, target: Replica[ServedModel], model: ServedModel, around: Surroundings
    ) -> None:
        self.target, self.model, self._around = target, model, around
        self.planner = Planner()
        self._drafter = Drafter(target, model, self.planner, around)
        self._verifier = Verifier(target, model, around)
        self._ready: dict[Stream, None] = {}  # oldest first
        self._in_rounds = 0
        self._lanes: set[asyncio.Task[None]] = set()  # each has a batch in flight
        self._most_lanes = 1

    def join(self, stream: Stream) -> None:
        stream.target, stream.resume = (
            Session(self.target, stream.opening, stream.tokens),
            self._offer,
        )
        self._offer(stream)

    async def _round(self, streams: list[Stream]) -> None:
        """plan → ProposeBatch → VerifyBatch → accept → emit"""
        drafted = await self._drafter.propose(streams, is_hidden=self._most_lanes > 1)
        if not (verdicts := await self._verifier.verify(streams)):
            return
        started, times = time.perf_counter(), _times(drafted, verdicts.answer)
        load = nodes = gained = 0
        for stream, verdict in verdicts.each:
            proposal = verdict.proposal

            def r(node: int, stream: Stream = stream) -> float:
                seed, position = stream.request.decoding.seed, len(stream.tokens)
                return noise.uniform(noise.key(seed, position, noise.Stream.TEST), node)

            kept, token = stream.rule(proposal, verdict.acceptance, verdict.corrections, r)
            if verdict.overflows:
                kept, token = verdict.stop_before_overflow(kept, token)
            new = [proposal.tokens[node] for node in kept]
            new.append(token)

            # Nothing is rolled back here: the next batches say which tokens to keep.
            if stream.drafted_to == len(stream.tokens):
                stream.drafted_to += len(new)
            stream.tokens += new
            stream.proposal, load = None, load + 1
            if stream.request.gamma is None:
                nodes, gained = nodes + len(proposal.tokens), gained + len(kept)
            self._emit(stream, verdict, kept, new, times)

        self._around.trace.span("accept and emit", started, load)
        emit_ms = (time.perf_counter() - started) * 1000
        self.planner.observe(verdicts.answer, drafted, nodes, gained)
        self._count_lanes(
            streams, drafted.waited_ms + verdicts.answer.trip_ms + emit_ms, verdicts.rows
        )

    def _emit(
        self, stream: Stream, verdict: Verdict, kept: list[int], new: list[int], times: Times
    ) -> None:
        try:
            response = stream.output.add(verdict, kept, new, times)
        except Exception as error:
            stream.leave_target(error)
            return
        self._around.metrics.count_round(verdict.proposal, len(kept), len(response.token_ids))
        stream.put(response)
        if response.finish_reason:
            stream.close()

    def _count_lanes(self, streams: list[Stream], outside_ms: float, rows: int) -> None:
        """Two half-batches take turns, where the target would otherwise wait for too long."""
        load, is_split = self._in_rounds + len(self._ready), self._most_lanes > 1
        self._most_lanes = 1
        if load > 1 and rows and self._drafter.can_overlap:
            whole = max(2, rows * load // len(streams))
            self._most_lanes += self.planner.should_split(whole, outside_ms, is_split)

    def _offer(self, stream: Stream) -> None:
        if stream.can_go_on:
            self._ready[stream] = None
            if len(self._lanes) < self._most_lanes:
                self._lanes.add(asyncio.create_task(self._run_lane()))

    async def _run_lane(self) -> None:
        try:
            while self._ready and len(self._lanes) <= self._most_lanes:
                await self._run(self._take())
        finally:
            self._lanes.discard(asyncio.current_task())

    def _take(self) -> list[Stream]:
        share = -(-(self._in_rounds + len(self._ready)) // self._most_lanes)
        taken = list(itertools.islice(self._ready, share))
        for stream in taken:
            del self._ready[stream]
        return [stream for stream in taken if stream.resume == self._offer]

    async def _run(self, streams: list[Stream]) -> None:
        self._in_rounds += len(streams)
        for stream in streams:
            stream.is_in_round = True
        try:
            await self._round(streams)
        except Exception as error:
            for stream in streams:
                stream.leave_target(error)
        self._in_rounds -= len(streams)
        # Those that were left out go first, in case the message was full.
        for stream in sorted(streams, key=lambda stream: stream.proposal is None):
            stream.is_in_round = False
            if stream.resume:
                stream.resume(stream)


def _times(drafted: Drafted, answer: Answer) -> Times:
    model_ms = sampling_ms = 0.0
    for report in answer.response.outcome.passes:
        model_ms, sampling_ms = model_ms + report.model_ms, sampling_ms + report.sampling_ms
    draft_ms = max(0.0, drafted.waited_ms - drafted.trip_ms)
    return Times(draft_ms, model_ms, sampling_ms, drafted.trip_ms + answer.trip_ms)
