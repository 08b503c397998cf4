"""Which target and which draft a request uses, and what happens to one that fails."""

import asyncio
import contextlib
import time
from typing import Any

from orchestrator.fleet import sessions
from orchestrator.fleet.catalog import Pin
from orchestrator.fleet.fleet import Fleet
from orchestrator.fleet.replica import Replica
from orchestrator.fleet.served_model import ServedModel
from specserve import v1
from specserve.errors import SpecserveError

PROPOSE_SECONDS = 3.0
_PROBE_SECONDS, _LONGEST_PROBE_SECONDS = 0.25, 30.0


def fits(replica: Replica[Any], length: int) -> bool:
    return length <= (replica.info.context_length or length)


async def wait_for_targets(
    fleet: Fleet, model: ServedModel, pin: Pin, length: int, deadline: float | None
) -> list[Replica[ServedModel]]:
    """Replicas of the request's version, with room for `length` tokens."""
    fleet.check_open()
    deadline = deadline or time.monotonic() + fleet.patience
    while True:
        able = [
            r for r in fleet.targets.replicas if r.model is model and r.answers and fits(r, length)
        ]
        ready = [replica for replica in able if replica.is_ready]
        if found := ready or (able if pin.is_fixed else []):  # the last may all be draining
            return found
        pin.reconsider(model)
        await fleet.wait_for_target(deadline, model)


async def probe_draft(draft: Replica[Any]) -> None:
    """The circuit breaker of a failed draft: try it with calls that no request waits for."""
    draft.failures += 1  # one that passes this test, yet fails requests, waits longer each time
    pause = min(_PROBE_SECONDS * 2 ** min(draft.failures, 16), _LONGEST_PROBE_SECONDS)
    while True:
        await asyncio.sleep(pause)
        session, request = (
            sessions.Session(draft, v1.Opening(), [0]),
            v1.ProposeBatchRequest(gammas=[0]),
        )
        with contextlib.closing(session), contextlib.suppress(SpecserveError):
            sessions.fill(request, [session])
            await sessions.send(draft, request, [session], PROPOSE_SECONDS)
            return
