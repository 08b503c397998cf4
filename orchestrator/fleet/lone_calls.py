"""Serves batches from a replica that takes a call for each session, as a user's own draft does."""

import asyncio
import contextlib
import itertools
import secrets
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from specserve import v1
from specserve.errors import (
    InvalidRequest,
    NotFound,
    Overflow,
    Overloaded,
    SpecserveError,
    Unavailable,
)
from specserve.protocol import limits, proposals, verdicts
from specserve.protocol.decoding import COUPLED

Send = Callable[[str, Any, float | None], Awaitable[Any]]  # a method, its request and a timeout
_RELEASE_SECONDS = 5.0
# A target's calls are deferred if none ends this soon: with only prompts among them, or at all.
_PROMPT_SECONDS, _DECODE_SECONDS = 0.05, 2.0
_STRAGGLER_SECONDS = 0.005


@dataclass
class _Session:
    id: str
    opening: v1.Opening
    task: asyncio.Task[Any] | None = None
    is_new: bool = True


class LoneCalls:
    def __init__(self, send: Send) -> None:
        self._send = send
        self._sessions: dict[int, _Session] = {}

    async def call(self, request: Any, timeout: float) -> Any:
        batch, started = request.batch, time.perf_counter()
        releases = [self._release(number) for number in batch.releases if number in self._sessions]
        for opening in batch.openings:
            known = self._sessions.get(batch.sessions[opening.entry])
            name = known.id if known else f"{opening.request_id}.{secrets.token_hex(16)}"
            own = v1.Opening.FromString(opening.SerializeToString())  # not the whole batch's memory
            self._sessions[batch.sessions[opening.entry]] = _Session(name, own)
        if not self._sessions.keys() >= set(batch.sessions):  # they were on a stream of batches
            await asyncio.gather(*releases)
            raise Unavailable("the replica has been replaced")
        sessions, tokens, contexts = (
            [self._sessions[n] for n in batch.sessions],
            iter(batch.tokens),
            [],
        )
        for session, keep, count in zip(sessions, batch.keeps, batch.counts, strict=True):
            scope, added = (
                b"" if keep else session.opening.cache_scope,
                itertools.islice(tokens, count),
            )
            contexts.append(
                v1.Context(session_id=session.id, keep=keep, append=added, cache_scope=scope)
            )

        is_target = isinstance(request, v1.VerifyBatchRequest)
        serve = self._verify if is_target else self._propose
        response: Any
        response, *_ = await asyncio.gather(serve(request, sessions, contexts, timeout), *releases)
        took_ms = (time.perf_counter() - started) * 1000  # which no time of theirs can exceed
        response.outcome.total_ms = min(took_ms, max(0, response.outcome.total_ms))
        return response

    def close(self) -> None:
        for session in self._sessions.values():
            if session.task:
                session.task.cancel()

    async def _propose(
        self, request: Any, sessions: list[_Session], contexts: list[v1.Context], timeout: float
    ) -> v1.ProposeBatchResponse:
        sharers = max(1, sum(session.opening.is_planned for session in sessions))
        prices = v1.Prices()
        prices.CopyFrom(proposals.share(request.prices, sharers))
        del prices.nodes[limits.MAX_TREE_NODES :]
        for session, context, gamma in zip(sessions, contexts, request.gammas, strict=True):
            opening = session.opening
            message = v1.ProposeRequest(
                context=context,
                decoding=opening.decoding,
                gamma=gamma,
                prices=prices if opening.is_planned and gamma else None,
                vocab_size=opening.vocab_size,
                pending=request.pending if request.HasField("pending") else None,
            )
            session.task = asyncio.ensure_future(self._send("Propose", message, timeout))
        await asyncio.gather(*(s.task for s in sessions if s.task), return_exceptions=True)

        response, chosen = v1.ProposeBatchResponse(), []
        for entry, session in enumerate(sessions):
            answer = _collect(session, entry, response.outcome) or v1.ProposeResponse()
            response.branches.extend(answer.branches)
            try:
                rule = session.opening.decoding.rule or COUPLED
                chosen.append(proposals.from_message(answer.proposal, rule))
            except InvalidRequest as error:
                response.outcome.failures.append(error.as_failure(entry))
                chosen.append(proposals.NO_PROPOSAL)
        proposals.pack(chosen, response.proposals)
        response.proposals.probabilities.extend(p for each in chosen for p in each.probabilities)
        return response

    async def _verify(
        self, request: Any, sessions: list[_Session], contexts: list[v1.Context], timeout: float
    ) -> v1.VerifyBatchResponse:
        """A deferred entry comes again unchanged, so its call can simply go on."""
        given, response = proposals.unpack(request.proposals), v1.VerifyBatchResponse()
        tops = [s.opening.logprobs if s.opening.HasField("logprobs") else None for s in sessions]
        for session, context, proposal, top in zip(sessions, contexts, given, tops, strict=True):
            if session.task is None:
                message = v1.VerifyRequest(
                    context=context,
                    decoding=session.opening.decoding,
                    proposal=proposals.to_message(proposal),
                    logprobs=top,
                    fingerprint=request.fingerprint,
                )
                # With no deadline: the time in a busy target's queue is no fault.
                session.task = asyncio.ensure_future(self._send("Verify", message, None))
        if tasks := [session.task for session in sessions if session.task]:
            seconds = _PROMPT_SECONDS if all(s.is_new for s in sessions) else _DECODE_SECONDS
            await asyncio.wait(tasks, timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
            await asyncio.wait(tasks, timeout=_STRAGGLER_SECONDS)

        for entry, (session, proposal, top) in enumerate(zip(sessions, given, tops, strict=True)):
            answer = _collect(session, entry, response.outcome)
            verdicts.add_message(response, answer or v1.VerifyResponse(), proposal, top)
            if answer and not response.outcome.passes:
                response.outcome.passes.append(answer.last_pass)
        return response

    def _release(self, number: int) -> Awaitable[None]:
        session = self._sessions.pop(number)
        if session.task:
            session.task.cancel()

        async def release() -> None:
            with contextlib.suppress(SpecserveError):  # its time-to-live will do it
                await self._send(
                    "Release", v1.ReleaseRequest(session_id=session.id), _RELEASE_SECONDS
                )

        return release()


def _collect(session: _Session, entry: int, outcome: v1.Outcome) -> Any:
    """The answer to its call, or None. An error that is not the entry's own fails the batch."""
    if not (task := session.task) or not task.done():
        outcome.deferred.append(entry)
        return None
    session.task, session.is_new = None, False
    error = NotFound("the call was cut off") if task.cancelled() else task.exception()
    if isinstance(error, (InvalidRequest, NotFound, Overflow, Overloaded)):
        outcome.failures.append(error.as_failure(entry))
        return None
    answer = task.result()
    outcome.total_ms = max(outcome.total_ms, answer.total_ms)
    return answer
