"""One draft or target: whether it may be used, and what has been learnt about it."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

from orchestrator.link import Credentials, Health, Link
from orchestrator.planner import Planner
from orchestrator.prefixes import RecentPrefixes
from orchestrator.turns import Turns
from specserve import v1
from specserve.errors import SetupError, SpecserveError, Unauthenticated

log = logging.getLogger(__name__)
_RETRY_SECONDS = 0.1

Admit = Callable[[v1.ModelInfoResponse], Awaitable[None]]  # raises SetupError to keep a replica out


class Replica:
    def __init__(self, service: str, address: str, name: str, credentials: Credentials) -> None:
        self.service, self.address = service, address
        self.link = Link(service, address, name, credentials)
        self.info = v1.ModelInfoResponse()
        self.refusal: SetupError | None = None
        self.load = 0  # requests of this orchestrator
        self.others = 0  # requests of other orchestrators, as last seen
        self.failures = 0  # in a row
        self.planner = Planner()
        self.turns = Turns()
        self.prefixes = RecentPrefixes()
        self._is_serving = False
        self._rests_until = 0.0
        self._probe: asyncio.Task[None] | None = None
        self._background: set[asyncio.Task[None]] = set()

    def __str__(self) -> str:
        return f"{self.service.lower()} at {self.address}"

    @property
    def is_ready(self) -> bool:
        """Whether it should be given new requests."""
        return self._is_serving and not self._is_suspended and time.monotonic() >= self._rests_until

    @property
    def sharers(self) -> int:
        """The requests that share its passes."""
        return max(1, self.load + self.others)

    def rest(self, seconds: float) -> None:
        self._rests_until = time.monotonic() + seconds

    def suspend(self, probe: Callable[["Replica"], Coroutine[Any, Any, None]]) -> None:
        """Give it no new requests until `probe` returns, or it has been away and come back."""
        if not self._is_suspended:
            self._probe = self.spawn(probe(self))

    async def watch(self, admit: Admit) -> None:
        """Follow the replica's health. It may come back as another model, so greet it each time."""
        reason = None
        while True:
            try:
                async for status in self.link.follow_health():
                    if status == Health.SERVICE_UNKNOWN:
                        self._refuse(SetupError(f"it is not a {self.service} service"))
                    self._set_serving(status == Health.SERVING and await self._greet(admit))
            except SpecserveError as error:
                if reason != (reason := str(error)):
                    log.info("waiting for the %s: %s", self, reason)
            self._set_serving(False)
            await asyncio.sleep(_RETRY_SECONDS)

    def spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Run a call that nobody waits for."""
        task = asyncio.create_task(work)
        self._background.add(task)
        task.add_done_callback(self._background.discard)
        return task

    async def close(self) -> None:
        self._set_serving(False)
        if self._background:  # a moment for the last Releases
            await asyncio.wait(self._background, timeout=0.5)
        for task in self._background:
            task.cancel()
        await self.link.close()

    @property
    def _is_suspended(self) -> bool:
        return self._probe is not None and not self._probe.done()

    async def _greet(self, admit: Admit) -> bool:
        try:
            info = await self.link.greet()
        except Unauthenticated:
            self._refuse(SetupError("it does not accept this orchestrator's --service-token"))
            return False
        try:
            await admit(info)
        except Exception as error:  # a SetupError, or a tokenizer that cannot be read
            self._refuse(error)
            return False
        info.ClearField("tokenizer")
        self.info, self.refusal = v1.ModelInfoResponse.FromString(info.SerializeToString()), None
        return True

    def _refuse(self, error: Exception) -> None:
        self.refusal = SetupError(f"{self} is kept out: {error}")

    def _set_serving(self, is_serving: bool) -> None:
        if is_serving != self._is_serving:
            log.info("%s %s", self, "joined" if is_serving else "left")
            self._rests_until = 0.0
            if self._probe:
                self._probe.cancel()
        self._is_serving = is_serving
