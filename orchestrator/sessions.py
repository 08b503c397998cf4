"""One request's sessions on a target and a draft. Either may change replica at any call."""

import asyncio
import contextlib
import logging
import math
import secrets
import time
from typing import Any

from orchestrator.fleet import Fleet
from orchestrator.metrics import Metrics
from orchestrator.pool import Pool
from orchestrator.replica import Replica
from specserve import limits, v1
from specserve.errors import InvalidRequest, Overloaded, SpecserveError, UnknownSession
from specserve.rpc import logs

log = logging.getLogger(__name__)
# A dead or frozen replica is noticed within seconds by its connection. These catch a stuck model.
_VERIFY_SECONDS = 900.0
_PROPOSE_SECONDS, _PROPOSE_SECONDS_PER_TOKEN = 3.0, 0.01
_RELEASE_SECONDS = 5.0
_TARGET_REST_SECONDS = 0.5  # after a failed call
_FULL_DRAFT_SECONDS = 2.0  # of plain decoding, before a draft that had no room is asked again
_PROBE_SECONDS, _LONGEST_PROBE_SECONDS = 0.25, 30.0
_MOST_RESENDS = 3
_MOST_INTERNAL_ERRORS = 2  # a request that breaks every replica must not tour them forever


class _Session:
    def __init__(self, pool: Pool, session_id: str, scope: bytes, metrics: Metrics) -> None:
        self.replica: Replica | None = None
        self._sent = 0  # tokens that the replica is believed to hold
        self._pool, self._id, self._scope, self._metrics = pool, session_id, scope, metrics

    def attach(self, tokens: list[int], context_length: int) -> Replica | None:
        """Stay with the replica in hand, unless the text has outgrown it."""
        if self.replica and self.replica.info.context_length < context_length:
            self.detach()
        if self.replica is None:
            self.replica, self._sent = self._pool.choose(tokens, self._scope, context_length), 0
            if self.replica:
                self.replica.load += 1
        return self.replica

    def detach(self) -> None:
        """Free the session in the background. If that fails, its time-to-live will."""
        if replica := self.replica:
            self.replica = None
            replica.load -= 1
            replica.spawn(_release(replica, self._id))

    async def _call(
        self, replica: Replica, method: str, request: Any, tokens: list[int], timeout: float
    ) -> Any:
        attempts = 0
        while True:
            context = v1.Context(session_id=self._id, keep=self._sent, append=tokens[self._sent :])
            context.cache_scope = b"" if self._sent else self._scope
            request.context.CopyFrom(context)
            try:
                response = await replica.link.call(method, request, timeout)
            except UnknownSession:
                self._sent, attempts = 0, attempts + 1
                if attempts > _MOST_RESENDS:
                    raise
                self._metrics.resends.inc()
            else:
                self._sent = len(tokens)
                return response

    def _fail_over(self, replica: Replica, error: SpecserveError) -> None:
        details = logs.fields(request_id=logs.request_id(self._id), code=error.code.name)
        log.warning("%s failed", replica, extra=details)
        self._metrics.failovers.labels(replica.service.lower()).inc()
        self.detach()
        self._id += "+"  # a late Release must not free the session that takes its place


class TargetSession(_Session):
    def __init__(
        self, fleet: Fleet, session_id: str, scope: bytes, metrics: Metrics, final_length: int
    ) -> None:
        super().__init__(fleet.targets, session_id, scope, metrics)
        self._fleet, self._final_length = fleet, final_length

    async def wait(self, tokens: list[int], deadline: float | None = None) -> Replica:
        """A replica with room for `tokens` and a proposal."""
        deadline = deadline or time.monotonic() + self._fleet.patience
        needed = min(len(tokens) + limits.MAX_GAMMA, self._final_length)
        while (replica := self.attach(tokens, needed)) is None:
            await self._fleet.wait_for_target(deadline)
        return replica

    async def verify(
        self, tokens: list[int], request: v1.VerifyRequest
    ) -> tuple[v1.VerifyResponse, float]:
        """The verdict of whichever replica can give it, and the milliseconds of that call."""
        deadline, internal_errors = None, 0
        while True:
            replica = await self.wait(tokens, deadline)
            started = time.perf_counter()
            try:
                verdict = await self._call(replica, "Verify", request, tokens, _VERIFY_SECONDS)
            except (InvalidRequest, Overloaded):
                raise
            except SpecserveError as error:
                internal_errors += type(error) is SpecserveError
                if internal_errors >= _MOST_INTERNAL_ERRORS:
                    raise
                replica.rest(_TARGET_REST_SECONDS)
                self._fail_over(replica, error)
                deadline = deadline or time.monotonic() + self._fleet.patience
            else:
                call_ms = (time.perf_counter() - started) * 1000
                replica.planner.observe_verify(verdict, call_ms)
                replica.others = max(0, verdict.last_pass.sequences - replica.load)
                return verdict, call_ms


class DraftSession(_Session):
    def __init__(self, fleet: Fleet, session_id: str, scope: bytes, metrics: Metrics) -> None:
        super().__init__(fleet.drafts, session_id, scope, metrics)
        self.trip_ms = 0.0  # of the last call, outside the draft
        self._paused_until = 0.0

    def can_propose(self, tokens: list[int]) -> bool:
        is_paused = time.monotonic() < self._paused_until
        return not is_paused and self.attach(tokens, len(tokens) + 1) is not None

    def unread(self, tokens: list[int]) -> int:
        return len(tokens) - self._sent

    async def propose(self, tokens: list[int], request: v1.ProposeRequest) -> v1.ProposeResponse:
        """A draft that fails costs only speed: the proposal is then empty."""
        replica = self.replica
        assert replica
        work = (self.unread(tokens) + request.gamma) * replica.load
        timeout = _PROPOSE_SECONDS + _PROPOSE_SECONDS_PER_TOKEN * work
        response, started = v1.ProposeResponse(), time.perf_counter()
        try:
            response = await self._call(replica, "Propose", request, tokens, timeout)
        except InvalidRequest:
            self._paused_until = math.inf
        except Overloaded:  # its cache is full, which is no fault
            self._paused_until = time.monotonic() + _FULL_DRAFT_SECONDS
            self.detach()
        except SpecserveError as error:
            replica.suspend(_wait_until_well)
            self._fail_over(replica, error)
        else:
            replica.failures = 0
        waited_ms = (time.perf_counter() - started) * 1000  # which its own times cannot exceed
        response.total_ms = min(waited_ms, max(0, response.total_ms))
        response.catch_up_ms = min(response.total_ms, max(0, response.catch_up_ms))
        self.trip_ms = waited_ms - response.total_ms
        return response


async def _wait_until_well(draft: Replica) -> None:
    """Try a failed draft with calls that no request waits for."""
    draft.failures += 1  # one that passes this test, yet fails requests, waits longer each time
    pause = min(_PROBE_SECONDS * 2 ** min(draft.failures, 16), _LONGEST_PROBE_SECONDS)
    context = v1.Context(session_id=secrets.token_hex(16), append=[0])
    while True:
        await asyncio.sleep(pause)
        with contextlib.suppress(SpecserveError):
            await draft.link.call("Propose", v1.ProposeRequest(context=context), _PROPOSE_SECONDS)
            draft.spawn(_release(draft, context.session_id))
            return


async def _release(replica: Replica, session_id: str) -> None:
    with contextlib.suppress(SpecserveError):
        await replica.link.call(
            "Release", v1.ReleaseRequest(session_id=session_id), _RELEASE_SECONDS
        )
