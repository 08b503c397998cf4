"""Keeps a draft that has hardware of its own at work while the target verifies."""

import asyncio
import time
from typing import NamedTuple

from orchestrator.fleet.sessions import DraftSession
from specserve import v1

_SHARE = 0.85  # of the time until the verdict, that the draft may spend


class Foreseen(NamedTuple):
    proposal: v1.Proposal | None = None  # for the way in which the round did end
    catch_up_ms: float = 0.0  # waited while the draft read a prompt


class Lookahead:
    def __init__(self, session: DraftSession) -> None:
        self._session = session
        self._call: asyncio.Task[v1.ProposeResponse] | None = None
        self._length = 0  # of the text that the call started from
        self._only_reads = False

    @property
    def is_reading(self) -> bool:
        """Whether the draft is still busy with the prompt."""
        return self._only_reads and self._call is not None and not self._call.done()

    def send(self, tokens: list[int], order: v1.ProposeRequest) -> None:
        self._call = asyncio.create_task(self._session.propose(tokens.copy(), order))
        self._length, self._only_reads = len(tokens), order.gamma == 0

    def draft_past(
        self, tokens: list[int], order: v1.ProposeRequest, pending: v1.Proposal, verify_ms: float
    ) -> None:
        """Have the next round drafted for the likeliest verdicts on `pending`."""
        if (spare_ms := verify_ms - self._session.trip_ms) > 0:
            order.pending.CopyFrom(v1.Pending(proposal=pending, budget_ms=_SHARE * spare_ms))
            self.send(tokens, order)

    async def collect(self, tokens: list[int]) -> Foreseen:
        if self._call is None:
            return Foreseen()
        started = time.perf_counter()
        response, self._call = await self._call, None
        waited_ms, outcome = (time.perf_counter() - started) * 1000, tokens[self._length :]
        hits = (branch.proposal for branch in response.branches if branch.outcome == outcome)
        return Foreseen(next(hits, None), waited_ms if response.catch_up_ms else 0.0)

    def cancel(self) -> None:
        if self._call:
            self._call.cancel()
