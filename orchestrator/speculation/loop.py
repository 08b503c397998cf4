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
        self._most_lanes, self._away_ms = 1, 0.0

    def join(self, stream: Stream) -> None:
        stream.target = Session(self.target, stream.opening, stream.tokens)
        if stream.states and not self.target.info.hidden_size:  # its head would starve here
            stream.leave_draft()
            stream.states = None
        stream.resume = self._offer
        self._offer(stream)

    async def _round(self, streams: list[Stream]) -> None:
        """plan → ProposeBatch → VerifyBatch → accept → emit"""
        drafted = await self._drafter.propose(streams, is_hidden=self._most_lanes > 1)
        steps = self._plain_steps(streams) if drafted.is_plain else 1
        if not (verified := await self._verifier.verify(streams, steps)):
            return
        answer, verdicts = verified
        started, times, rows = time.perf_counter(), _times(drafted, answer), 0
        for stream, verdict in verdicts:
            proposal, rows = verdict.proposal, rows + len(verdict.proposal.tokens) + 1
            if stream.scoring:
                stream.score(stream.scoring, verdict)
                continue
            kept, new = _accept(stream, verdict) if proposal.tokens else ([], verdict.plain_tokens)

            # Nothing is rolled back here: the next batches say which tokens to keep.
            stream.advance(new)
            self._emit(stream, verdict, kept, new, times)
            if stream.request.gamma is None and not proposal.is_given:
                drafted.nodes += len(proposal.tokens)
                drafted.kept += len(kept)

        self._around.trace.span("accept and emit", started, len(verdicts))
        self.planner.observe(answer, drafted)
        away_ms = times.draft_ms + times.rpc_ms + (time.perf_counter() - started) * 1000
        self._count_lanes(rows, len(streams), away_ms / steps)

    def _plain_steps(self, streams: list[Stream]) -> int:
        """A first token waits for no other, and a prediction may match again at any token."""
        if any(len(s.tokens) <= len(s.request.prompt) or s.prediction for s in streams):
            return 1
        most = max([stream.final_length - len(stream.tokens) for stream in streams], default=1)
        return min(most, self.planner.plain_steps(len(streams)))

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
        elif decoding := stream.output.transcript.new_decoding:
            stream.output.transcript.new_decoding = None
            stream.constrain(decoding)

    def _count_lanes(self, rows: int, streams: int, away_ms: float) -> None:
        """Two half-batches take turns, where the target would otherwise wait for too long."""
        load, lanes = self._in_rounds + len(self._ready), self._most_lanes
        # What a whole batch spends away from the target. A half spends over half of that.
        away_ms *= 1.25 if lanes > 1 else 1
        self._away_ms += 0.1 * (min(away_ms, 2 * self._away_ms + 1) - self._away_ms)
        can_split = load > 1 and rows > 0 and self._drafter.can_overlap
        splits = can_split and self.planner.should_split(rows * load // streams, self._away_ms)
        self._most_lanes = 2 if splits else 1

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
        if scoring := [stream for stream in taken if stream.scoring]:
            late = set(scoring[self.planner.most_scored() :])  # they are then first in line
            taken = [stream for stream in taken if stream not in late]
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


def _accept(stream: Stream, verdict: Verdict) -> tuple[list[int], list[int]]:
    """The nodes that the rule keeps; and their tokens, followed by one of the target's own."""
    proposal = verdict.proposal
    kept, own = stream.rule(proposal, verdict.acceptance, verdict.corrections, stream.draw)
    if verdict.overflows:
        kept, own = verdict.stop_before_overflow(kept, own)
    return kept, [*[proposal.tokens[node] for node in kept], own]


def _times(drafted: Drafted, answer: Answer) -> Times:
    draft_ms = max(0.0, drafted.waited_ms - drafted.trip_ms)
    return Times(draft_ms, answer.model_ms, answer.sampling_ms, drafted.trip_ms + answer.trip_ms)
