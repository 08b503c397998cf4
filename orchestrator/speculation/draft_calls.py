"""The calls to drafts. One that fails costs only speed: its requests' rounds are then plain."""

import asyncio
import itertools
import math
import re
import time
from collections import defaultdict
from typing import Any

from orchestrator.fleet import placement, sessions
from orchestrator.fleet.replica import Replica
from orchestrator.speculation.planner import Drafted, Plan, Planner
from orchestrator.speculation.stream import Stream
from orchestrator.speculation.surroundings import Surroundings
from specserve import v1
from specserve.errors import InvalidRequest, NotFound, SetupError, SpecserveError
from specserve.protocol import limits, proposals
from specserve.protocol.decoding import COUPLED
from specserve.protocol.proposals import Proposal

SHORT_PREFILL = 64  # tokens, that the draft computes within a round; more take calls of their own
_FULL_DRAFT_SECONDS = 2.0  # of plain decoding, before a draft that had no room is asked again
_SECONDS_PER_TOKEN = 0.01  # of a prefill, for a draft that cannot answer until it is done


class DraftCalls:
    def __init__(self, planner: Planner, around: Surroundings) -> None:
        self._planner, self._around = planner, around
        self._to_prefill: list[Stream] = []

    async def propose(self, streams: list[Stream], plan: Plan | None, drafted: Drafted) -> None:
        groups = _by_draft(streams)
        calls = [self._propose(*group, plan, len(groups), drafted) for group in groups.items()]
        await (calls[0] if len(calls) == 1 else asyncio.gather(*calls))

    def prefill_later(self, stream: Stream) -> None:
        self._to_prefill.append(stream)

    def start_prefills(self) -> list[tuple[asyncio.Task[None], Stream]]:
        """They go on in the background. Returns each draft's task, with one of its streams."""
        if not self._to_prefill:
            return []
        groups, self._to_prefill, started = _by_draft(self._to_prefill), [], []
        for replica, streams in groups.items():
            started.append((task := replica.spawn(self._prefill(replica, streams)), streams[0]))
            for stream in streams:
                # A fixed gamma holds from the first round, so that a seed fixes the rounds too.
                stream.draft_task, stream.awaits_draft = task, stream.request.gamma is not None
        return started

    def draft_ahead(self, stream: Stream, plan: Plan, pending: v1.Pending) -> None:
        assert stream.draft
        request = v1.ProposeBatchRequest(prices=plan.prices, pending=pending)
        call = self._call(stream.draft.replica, request, [stream], placement.PROPOSE_SECONDS)
        stream.draft_task, stream.ahead_from = stream.draft.replica.spawn(call), len(stream.tokens)

    async def collect_branch(self, stream: Stream) -> Proposal | None:
        """What was drafted ahead for the way in which the last round ended, if anything."""
        if not (stream.ahead_from and (task := stream.draft_task)):
            return None
        await asyncio.wait([task])
        outcome, stream.draft_task, stream.ahead_from = stream.tokens[stream.ahead_from :], None, 0
        answer = None if task.cancelled() else task.result()
        for branch in answer.response.branches if answer else ():
            if branch.outcome == outcome:
                try:
                    return proposals.from_message(branch.proposal, COUPLED)
                except InvalidRequest as error:
                    complain(stream, error)
        return None

    async def _propose(
        self,
        replica: Replica[Any],
        streams: list[Stream],
        plan: Plan | None,
        parts: int,
        drafted: Drafted,
    ) -> None:
        request, seconds = v1.ProposeBatchRequest(), placement.PROPOSE_SECONDS
        request.budget_ms = seconds * 1000 / 2
        if plan:
            request.prices.CopyFrom(proposals.share(plan.prices, parts))
            if all(stream.request.gamma is None for stream in streams):
                request.budget_ms = min(request.budget_ms, plan.draft_budget_ms)
        if not (answer := await self._call(replica, request, streams, seconds)):
            return
        drafted.trip_ms = max(drafted.trip_ms, answer.trip_ms)
        drafted.prefill_ms += answer.prefill_ms
        for entry, proposal in enumerate(proposals.unpack(answer.response.proposals)):
            stream = streams[entry]
            if entry not in answer.unanswered:
                stream.proposal, stream.drafted_to = proposal, len(stream.tokens)
                drafted.sharers += stream.request.gamma is None
            elif stream.request.gamma:  # it sits this round out, if the next may do better
                failure = answer.unanswered[entry]
                if failure is None or (
                    isinstance(failure, NotFound) and request.batch.keeps[entry]
                ):
                    stream.proposal = None

    async def _prefill(self, replica: Replica[Any], streams: list[Stream]) -> None:
        while streams := _keep_prefilling(streams, [_is_on(s, replica) for s in streams]):
            request, seconds = v1.ProposeBatchRequest(), placement.PROPOSE_SECONDS
            timer = asyncio.get_running_loop().call_later(seconds, _stop_waiting, streams)
            if not replica.link.takes_batches:
                seconds += _SECONDS_PER_TOKEN * sum(len(stream.tokens) for stream in streams)
            answer = await self._call(replica, request, streams, seconds, is_prefill=True)
            timer.cancel()
            left = {*range(len(request.gammas), len(streams))}  # the message was full
            left.update(answer.response.outcome.deferred if answer else ())
            if answer:  # hidden states may have filled it
                held = enumerate(stream.draft for stream in streams)
                left.update(e for e, s in held if s and s.sent and s.unsent > SHORT_PREFILL)
            streams = _keep_prefilling(streams, [entry in left for entry in range(len(streams))])

    async def _call(
        self,
        replica: Replica[Any],
        request: v1.ProposeBatchRequest,
        streams: list[Stream],
        timeout: float,
        is_prefill: bool = False,
    ) -> sessions.Answer | None:
        held = [stream.draft for stream in streams if stream.draft]
        streams[:] = [stream for stream in streams if stream.draft]  # a client may have gone
        count = sessions.fill(request, held)
        request.gammas.extend([0] * count if is_prefill else [*map(_gamma, streams[:count])])
        try:
            answer = await sessions.send(replica, request, held, timeout)
            proposals.check_shape(answer.response.proposals, count)
        except SpecserveError as error:
            self._around.report_failure(replica, error, len(streams))
            replica.suspend(placement.probe_draft)
            for stream in streams:
                stream.leave_draft()
            return None
        replica.failures = 0
        self._around.trace.call(replica, answer, count)
        self._planner.observe_draft(answer)
        for entry, failure in answer.unanswered.items():
            _set_back(streams[entry], failure)
        return answer


def complain(stream: Stream, error: SpecserveError) -> None:
    if stream.draft:
        reason = re.sub(r" \d+", " N", str(error))  # so that it is logged once
        replica = stream.draft.replica
        replica.complain(f"a proposal of the {replica} was dropped: {reason}")


def _set_back(stream: Stream, error: SpecserveError | None) -> None:
    if error is None or isinstance(error, NotFound):
        return
    if isinstance(error, InvalidRequest) and str(error).startswith("proposal"):
        complain(stream, error)
        return
    if isinstance(error, SetupError) and stream.draft and stream.draft.model:
        stream.draft.model.forget_targets()
    pause = math.inf if isinstance(error, InvalidRequest) else _FULL_DRAFT_SECONDS
    stream.wants_states = False
    stream.no_draft_until = max(stream.no_draft_until, time.monotonic() + pause)
    stream.leave_draft()


def _gamma(stream: Stream) -> int:
    remaining = stream.final_length - len(stream.tokens)
    return min(stream.request.gamma or limits.MAX_GAMMA, remaining - 1)


def _by_draft(streams: list[Stream]) -> dict[Replica[Any], list[Stream]]:
    groups = defaultdict(list)
    for stream in streams:
        if stream.draft:
            groups[stream.draft.replica].append(stream)
    return groups


def _is_on(stream: Stream, replica: Replica[Any]) -> bool:
    return stream.draft is not None and stream.draft.replica is replica


def _keep_prefilling(streams: list[Stream], goes_on: list[bool]) -> list[Stream]:
    for stream in itertools.compress(streams, [not each for each in goes_on]):
        stream.draft_task = None
        _stop_waiting([stream])
    return list(itertools.compress(streams, goes_on))


def _stop_waiting(streams: list[Stream]) -> None:
    for stream in streams:
        stream.awaits_draft = False
        if stream.resume:
            stream.resume(stream)
