"""Gets each round's proposals: none, fresh ones, or one drafted while the target was busy."""

import asyncio
import functools
import time

from orchestrator.fleet import placement, sessions
from orchestrator.fleet.pool import choose
from orchestrator.fleet.replica import Replica
from orchestrator.fleet.served_model import ServedModel
from orchestrator.speculation.draft_calls import SHORT_PREFILL, DraftCalls
from orchestrator.speculation.planner import LEAST_TOKENS, Drafted, Plan, Planner
from orchestrator.speculation.stream import Stream
from orchestrator.speculation.surroundings import Surroundings
from specserve import v1
from specserve.protocol import proposals
from specserve.protocol.decoding import COUPLED
from specserve.protocol.proposals import NO_PROPOSAL

_TURN_SECONDS = 0.5  # that a target waits for a prefill on its own processors, before a round
_AHEAD_SHARE = 0.85  # of the time until the verdict, that the draft may spend on the next round


class Drafter:
    def __init__(
        self,
        target: Replica[ServedModel],
        model: ServedModel,
        planner: Planner,
        around: Surroundings,
    ) -> None:
        self._target, self._model, self._planner, self._around = target, model, planner, around
        self._calls = DraftCalls(planner, around)
        self._turns: set[asyncio.Task[None]] = set()  # prefills on the target's processors
        self.can_overlap = False  # other work could run beside the target's pass

    async def propose(self, streams: list[Stream], is_hidden: bool) -> Drafted:
        """Give each stream its proposal, but for those that wait for their draft."""
        started = time.perf_counter()
        drafted = Drafted(len(streams), is_hidden, any(s.request.gamma is None for s in streams))
        fixed, planned = self._attach(streams)
        if not (fixed or planned):
            return drafted
        drafted.planned = len(planned)
        drafted.can_draft_ahead = len(streams) == 1 == len(planned) and self._is_idle(planned[0])
        drafted.lacking = [count for stream in planned if (count := _lacking(stream))]
        room = max([s.final_length - len(s.tokens) for s in planned], default=0)
        rows = len(streams) + sum([stream.request.gamma or 0 for stream in fixed])
        certain = sum([max(0, s.certain_length - len(s.tokens)) for s in planned])
        plan = self._planner.plan(drafted, rows, certain, room) if planned else None
        is_worth_states = bool(plan) or self._planner.is_hopeful(drafted.load)
        for stream in fixed + planned:
            stream.wants_states = is_worth_states or stream.request.gamma is not None
        fixed, ready = ([s for s in each if s.can_be_drafted] for each in (fixed, planned))
        wanting = await self._catch_up(fixed + await self._admit(ready, plan, drafted), drafted)
        if wanting:
            await self._calls.propose(wanting, plan, drafted)
        drafted.waited_ms = (time.perf_counter() - started) * 1000
        if plan and drafted.can_draft_ahead:
            self._draft_ahead(planned[0], plan)
        drafted.is_plain = not (fixed or wanting or (plan and drafted.can_draft_ahead))
        return drafted

    def _attach(self, streams: list[Stream]) -> tuple[list[Stream], list[Stream]]:
        """Those that could have a draft this round: with a fixed gamma, and with a planned one."""
        now, drafts, gives_states = time.monotonic(), None, self._target.info.hidden_size > 0
        fixed: list[Stream] = []
        planned: list[Stream] = []
        for stream in streams:
            if stream.proposal is not None:
                continue
            if stream.prediction:
                best_length = functools.partial(self._planner.best_chain, len(streams))
                stream.proposal = stream.prediction.propose(stream.tokens, best_length)
                if stream.proposal:
                    continue
            stream.proposal, length = NO_PROPOSAL, len(stream.tokens) + 1
            if now < stream.no_draft_until or length >= stream.final_length:
                continue
            if (held := stream.draft) and not (
                held.model is held.replica.model and placement.fits(held.replica, length)
            ):
                stream.leave_draft()
            if not stream.draft:
                if drafts is None:
                    drafts = self._around.fleet.drafts_for(self._model, gives_states)
                if not (able := [draft for draft in drafts if placement.fits(draft, length)]):
                    continue
                replica = choose(able, stream.tokens, stream.opening.cache_scope)
                stream.join_draft(replica, self._model)
            (planned if stream.request.gamma is None else fixed).append(stream)
        if drafting := fixed or planned:
            self.can_overlap = self._has_own_hardware(drafting[0])
        elif not any(stream.draft for stream in streams):
            self.can_overlap = self._target.info.device != "cpu"
        return fixed, planned

    async def _admit(
        self, planned: list[Stream], plan: Plan | None, drafted: Drafted
    ) -> list[Stream]:
        """Those whose text the draft has, or can afford to compute."""
        admitted, for_branches = [], plan
        if plan and not plan.can_wait:
            plan = None
        for stream in planned:
            if stream.draft_task and await self._use_branch(stream, for_branches):
                drafted.sharers += 1
            elif not (session := stream.draft) or stream.draft_task:
                continue
            elif (length := len(stream.tokens)) == stream.drafted_to and not session.skipped:
                admitted += [stream] if plan else []
            elif not (self._shares_hardware(stream) or _is_near(session)):
                if plan or self._planner.is_hopeful(drafted.load):  # it costs the target nothing
                    self._calls.prefill_later(stream)
            elif length == len(stream.request.prompt):  # the first token waits for no draft
                continue
            elif plan and self._afford(stream, session, plan):
                admitted.append(stream)
        self._calls.start_prefills()
        return admitted

    def _afford(self, stream: Stream, session: sessions.Session, plan: Plan) -> bool:
        """Where all that it lacks would be too great a bet, the draft begins with only the end."""
        length, decoding = len(stream.tokens), stream.opening.decoding
        most = plan.affordable_tokens(stream.final_length - length)
        has = session.sent - session.skipped if session.sent else 0
        can_skip = session.replica.link.takes_batches
        kept = length
        if decoding.constraint.ByteSize():  # a grammar needs all that it covers
            kept = decoding.constraint_start or decoding.prompt_length
        skipped = max(0, min(length - most, kept - 1)) if can_skip else 0
        missed = 0 if stream.drafted_to == length else session.unsent
        is_out_of_reach = not has or missed > most  # which may grow faster than the balance does
        is_better = session.skipped and (not skipped or length - skipped > 4 * has)
        if (is_out_of_reach or is_better) and most >= length - skipped >= min(length, LEAST_TOKENS):
            session.sent, session.skipped = 0, skipped
            return plan.spend(length - skipped)
        return bool(has) and plan.spend(missed)

    async def _catch_up(self, streams: list[Stream], drafted: Drafted) -> list[Stream]:
        """Start the long prefills, and return the streams that need none."""
        for stream in streams:
            if stream.draft and stream.draft.unsent > SHORT_PREFILL and not stream.draft_task:
                self._calls.prefill_later(stream)
        for task, first in self._calls.start_prefills():
            if self._shares_hardware(first):
                self._turns.add(task)
                task.add_done_callback(self._turns.discard)
        if self._turns:  # side by side, each would slow the other by more than half
            started = time.perf_counter()
            await asyncio.wait(self._turns, timeout=_TURN_SECONDS)
            drafted.prefill_ms += (time.perf_counter() - started) * 1000
        for stream in streams:
            if stream.draft_task and stream.awaits_draft:
                stream.proposal = None
        return [stream for stream in streams if stream.draft and not stream.draft_task]

    def _draft_ahead(self, stream: Stream, plan: Plan) -> None:
        """While the target verifies, have the next round drafted for its likeliest outcomes."""
        proposal = stream.proposal or NO_PROPOSAL
        spare_ms = plan.verify_ms[len(proposal.tokens)] - self._planner.draft_trip_ms
        if stream.draft and _is_near(stream.draft) and not stream.draft_task and spare_ms > 0:
            message, budget_ms = proposals.to_message(proposal), _AHEAD_SHARE * spare_ms
            self._calls.draft_ahead(stream, plan, v1.Pending(proposal=message, budget_ms=budget_ms))

    async def _use_branch(self, stream: Stream, plan: Plan | None) -> bool:
        """If one was drafted for how the last round did end. It beats waiting for a better one."""
        proposal = await self._calls.collect_branch(stream)
        if plan is None or proposal is None or stream.draft is None:
            return False
        stream.proposal, stream.drafted_to = proposal, len(stream.tokens)
        return True

    def _is_idle(self, stream: Stream) -> bool:
        """Whether its draft could work on the next round at no cost to anyone."""
        held = stream.draft  # the next round's states or text would be unknown to some
        is_alone = held and held.replica.load == 1 and not (held.states or held.tokenizer_id)
        is_coupled = stream.request.decoding.rule == COUPLED
        return bool(is_alone) and is_coupled and self._has_own_hardware(stream)

    def _shares_hardware(self, stream: Stream) -> bool:
        return _hardware(stream) == self._target.info.hardware_id != ""

    def _has_own_hardware(self, stream: Stream) -> bool:
        """Lookup has none, and leaves a GPU free all the same."""
        if not _hardware(stream):
            return self._target.info.device != "cpu"
        return not self._shares_hardware(stream)


def _lacking(stream: Stream) -> int:
    """The least that the draft must read first. A prefill in the background costs nothing."""
    is_level = stream.drafted_to == len(stream.tokens) or stream.draft_task
    return 0 if is_level or not stream.draft else min(stream.draft.unsent, LEAST_TOKENS)


def _is_near(session: sessions.Session | None) -> bool:
    return session is not None and session.sent > 0 and session.unsent <= SHORT_PREFILL


def _hardware(stream: Stream) -> str:
    return stream.draft.replica.info.hardware_id if stream.draft else ""
