"""One request's sessions on a target and a draft. Either may change replica at any call."""

import asyncio
import contextlib
import logging
import math
import secrets
import time
from dataclasses import dataclass
from typing import Any, Generic

from orchestrator.fleet.catalog import Pin
from orchestrator.fleet.draft_model import DraftModel
from orchestrator.fleet.fleet import Fleet
from orchestrator.fleet.pool import choose
from orchestrator.fleet.replica import M, Replica
from orchestrator.fleet.served_model import ServedModel
from orchestrator.metrics import Metrics
from specserve import v1
from specserve.errors import InvalidRequest, NotFound, Overflow, Overloaded, SpecserveError
from specserve.protocol import limits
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


@dataclass(frozen=True)
class Owner:
    """What a request's sessions have in common."""

    fleet: Fleet
    model: ServedModel
    session_id: str
    scope: bytes
    metrics: Metrics


class _Session(Generic[M]):
    def __init__(self, owner: Owner) -> None:
        self.replica: Replica[M] | None = None
        self._sent = 0  # tokens that the replica is believed to hold
        self._fleet, self._model, self._metrics = owner.fleet, owner.model, owner.metrics
        self._id, self._scope = owner.session_id, owner.scope
        self._served: M | None = None  # by the replica, when it was chosen

    def attach(self, tokens: list[int], length: int) -> Replica[M] | None:
        """Stay with the replica in hand, unless the text has outgrown it or it has changed."""
        if (held := self.replica) and not (held.model is self._served and _fits(held, length)):
            self.detach()
        if self.replica is None and (candidates := self._candidates(length)):
            self.replica, self._sent = choose(candidates, tokens, self._scope), 0
            self.replica.load += 1
            self._served = self.replica.model
        return self.replica

    def _candidates(self, length: int) -> list[Replica[M]]:
        raise NotImplementedError

    def detach(self) -> None:
        """Free the session in the background. If that fails, its time-to-live will."""
        if replica := self.replica:
            self.replica = None
            replica.load -= 1
            replica.spawn(_release(replica, self._id))
            self._id += "+"  # a late Release must not free the session that takes its place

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
            except NotFound:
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


class TargetSession(_Session[ServedModel]):
    def __init__(self, owner: Owner, pin: Pin, final_length: int) -> None:
        super().__init__(owner)
        self._pin, self._final_length = pin, final_length

    async def wait(self, tokens: list[int], deadline: float | None = None) -> Replica[ServedModel]:
        """A replica of the request's version, with room for `tokens` and a proposal."""
        self._fleet.check_open()
        deadline = deadline or time.monotonic() + self._fleet.patience
        needed = min(len(tokens) + limits.MAX_GAMMA, self._final_length)
        while (replica := self.attach(tokens, needed)) is None:
            self._pin.reconsider(self._model)
            await self._fleet.wait_for_target(deadline, self._model)
        return replica

    def _candidates(self, length: int) -> list[Replica[ServedModel]]:
        replicas = self._fleet.targets.replicas
        able = [r for r in replicas if r.model is self._model and r.answers and _fits(r, length)]
        ready = [replica for replica in able if replica.is_ready]
        return able if self._pin.is_fixed and not ready else ready  # the last may all be draining

    async def verify(
        self, tokens: list[int], request: v1.VerifyRequest
    ) -> tuple[v1.VerifyResponse, float]:
        """The verdict of whichever replica can give it, and the milliseconds of that call."""
        deadline, internal_errors = None, 0
        request.fingerprint = self._model.fingerprint  # another may have taken the address just now
        while True:
            replica = await self.wait(tokens, deadline)
            started = time.perf_counter()
            try:
                verdict = await self._call(replica, "Verify", request, tokens, _VERIFY_SECONDS)
            except (InvalidRequest, Overflow, Overloaded):
                raise
            except SpecserveError as error:
                self._fleet.check_open()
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


class DraftSession(_Session[DraftModel]):
    def __init__(self, owner: Owner) -> None:
        super().__init__(owner)
        self.trip_ms = 0.0  # of the last call, outside the draft
        self._paused_until = 0.0

    def can_propose(self, tokens: list[int]) -> bool:
        is_paused = time.monotonic() < self._paused_until
        return not is_paused and self.attach(tokens, len(tokens) + 1) is not None

    def _candidates(self, length: int) -> list[Replica[DraftModel]]:
        return [draft for draft in self._fleet.drafts_for(self._model) if _fits(draft, length)]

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


def _fits(replica: Replica[Any], length: int) -> bool:
    return length <= (replica.info.context_length or length)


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
