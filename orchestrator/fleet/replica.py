"""One draft or target: whether it may be used, and what has been learnt about it."""

import asyncio
import itertools
import logging
import re
import time
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

from orchestrator.fleet.link import Credentials, Health, Link
from orchestrator.fleet.prefixes import RecentPrefixes
from specserve import v1
from specserve.errors import (
    DeadlineExceeded,
    SetupError,
    SpecserveError,
    Unauthenticated,
    Unavailable,
)
from specserve.rpc.logs import startup

log = logging.getLogger(__name__)
_RETRY_SECONDS = 0.1
_MOST_COMPLAINTS = 8
# How gRPC tells of a server that has not started, or is still loading its model.
_NOT_UP = re.compile(r"refused|no such file|timed out|timeout|deadline", re.IGNORECASE)

# It raises SetupError to keep a replica out.
type Admit[M] = Callable[[v1.ModelInfoResponse], Awaitable[M]]


class Replica[M]:
    def __init__(self, service: str, address: str, name: str, credentials: Credentials) -> None:
        self.service, self.address = service, address
        self.link = Link(service, address, name, credentials)
        self.info = v1.ModelInfoResponse()
        self.model: M | None = None  # what it served when it was last greeted
        self.refusal = ""
        self.is_listed = True  # its address is among those of its name
        self.load = 0  # requests of this orchestrator
        self.numbers = itertools.count()  # for sessions
        self.releases: list[int] = []  # that the next batch takes along
        self.endings: list[v1.Ending] = []  # of those sessions
        self.failures = 0  # in a row
        self.prefixes = RecentPrefixes()
        self.tapped: set[int] = set()  # layers that this target has been asked for the inputs of
        self._is_connected = self._is_serving = False
        self._rests_until = 0.0
        self._complaints: set[str] = set()
        self._probe: asyncio.Task[None] | None = None
        self._background: set[asyncio.Task[None]] = set()

    def __str__(self) -> str:
        return f"{self.service.lower()} at {self.address}"

    @property
    def is_in_service(self) -> bool:
        return self._is_serving and self.is_listed

    @property
    def answers(self) -> bool:
        """Whether it can take over a stream, as one that is draining still can."""
        is_resting = self._is_suspended or time.monotonic() < self._rests_until
        return self._is_connected and not is_resting

    @property
    def is_ready(self) -> bool:
        """Whether it should be given new requests."""
        return self.is_in_service and self.answers

    def rest(self, seconds: float) -> None:
        self._rests_until = time.monotonic() + seconds

    def suspend(self, probe: Callable[["Replica[M]"], Coroutine[Any, Any, None]]) -> None:
        """Give it no new requests until `probe` returns, or it has been away and come back."""
        if not self._is_suspended:
            self._probe = self.spawn(probe(self))

    def complain(self, message: str) -> None:
        """Log a fault that will go on until someone mends it, but only once."""
        if message not in self._complaints and len(self._complaints) < _MOST_COMPLAINTS:
            self._complaints.add(message)
            log.error("%s", message)

    async def watch(self, admit: Admit[M]) -> None:
        """Follow the replica's health. It may come back as another model, so greet it each time."""
        reason = None
        while True:
            try:
                async for status in self.link.follow_health():
                    if status == Health.SERVICE_UNKNOWN:
                        self._refuse(f"it is not a {self.service} service")
                    self._set_serving(status == Health.SERVING and await self._greet(admit))
            except SpecserveError as error:
                now = " to start" if _NOT_UP.search(str(error)) else f": {error}"
                if reason != (reason := now):
                    startup.info("waiting for the %s%s", self, reason)
            self._is_connected = False
            self._set_serving(False)
            await asyncio.sleep(_RETRY_SECONDS)

    def spawn(self, work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        """Run a call that nobody waits for."""
        task = asyncio.create_task(work)
        self._background.add(task)
        task.add_done_callback(self._background.discard)
        return task

    async def close(self) -> None:
        self._is_connected = self._is_serving = False
        if self._background:  # a moment for the last Releases
            await asyncio.wait(self._background, timeout=0.5)
        for task in self._background:
            task.cancel()
        await self.link.close()

    @property
    def _is_suspended(self) -> bool:
        return self._probe is not None and not self._probe.done()

    async def _greet(self, admit: Admit[M]) -> bool:
        try:
            info = await self.link.greet()
            model = await admit(info)
        except (Unavailable, DeadlineExceeded):
            raise
        except Unauthenticated:
            self._refuse("it does not accept this orchestrator's --service-token")
            return False
        except Exception as error:  # a SetupError, or an Info that fails or cannot be read
            self._refuse(str(error) if isinstance(error, SetupError) else f"Info: {error}")
            return False
        if model is not self.model:
            self.prefixes = RecentPrefixes()
        info.ClearField("tokenizer")
        self.info = v1.ModelInfoResponse.FromString(info.SerializeToString())  # which frees it
        self.model, self.refusal, self._is_connected = model, "", True
        self._complaints.clear()
        self.tapped.clear()
        return True

    def _refuse(self, reason: str) -> None:
        self.refusal, self._is_connected = f"{self} is kept out: {reason}", False

    def _set_serving(self, is_serving: bool) -> None:
        if is_serving != self._is_serving:
            startup.info("%s %s", self, "joined" if is_serving else "left")
            self._rests_until = 0.0
            if self._probe:
                self._probe.cancel()
        self._is_serving = is_serving
