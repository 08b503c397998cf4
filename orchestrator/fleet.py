"""The targets and drafts that one orchestrator uses. They may start in any order."""

import asyncio
import logging
import time
from collections.abc import Sequence

from orchestrator.handshake import ServedModel
from orchestrator.link import Credentials
from orchestrator.pool import Pool
from specserve import v1
from specserve.errors import Unavailable

log = logging.getLogger(__name__)
POLL_SECONDS = 0.02


class Fleet:
    def __init__(
        self,
        targets: Sequence[str],
        drafts: Sequence[str],
        credentials: Credentials,
        patience: float,
    ) -> None:
        self.model: ServedModel | None = None
        self.patience = patience  # seconds that a request waits for a target
        self._first_target = asyncio.Lock()
        self._has_model = asyncio.Event()
        self._has_had_draft = False
        self._reported: dict[str, str] = {}
        self.targets = Pool("Target", targets, credentials, self._admit_target)
        self.drafts = Pool("Draft", drafts, credentials, self._admit_draft)

    async def served_model(self) -> ServedModel:
        deadline = time.monotonic() + self.patience
        while self.model is None:
            await self.wait_for_target(deadline)
        # Caches differ in size. Each request goes to a target that has room for it.
        lengths = (target.info.context_length for target in self.targets.ready)
        self.model.context_length = max(lengths, default=self.model.context_length)
        return self.model

    async def wait_for_target(self, deadline: float) -> None:
        if time.monotonic() >= deadline:
            raise Unavailable(f"no target has been available for {self.patience:g} s")
        await asyncio.sleep(POLL_SECONDS)

    def report_refusals(self) -> None:
        """Log each replica that is kept out. A pool with nothing else, ever, is a wrong setup."""
        for pool in (self.targets, self.drafts):
            refusals = {r.address: r.refusal for r in pool.replicas if r.refusal}
            has_worked = self.model if pool is self.targets else self._has_had_draft
            if not has_worked and len(refusals) >= max(len(pool.replicas), len(pool.names), 1):
                raise next(iter(refusals.values()))
            for address, refusal in refusals.items():
                if self._reported.get(address) != str(refusal):
                    self._reported[address] = str(refusal)
                    log.error("%s", refusal)

    async def close(self) -> None:
        await self.targets.close()
        await self.drafts.close()

    async def _admit_target(self, info: v1.ModelInfoResponse) -> None:
        async with self._first_target:
            if self.model is None:
                self.model = await asyncio.to_thread(ServedModel, info)
                self._has_model.set()
        self.model.check_target(info)

    async def _admit_draft(self, info: v1.ModelInfoResponse) -> None:
        """Drafts may differ from one another, since none can change the output."""
        await self._has_model.wait()
        assert self.model
        await asyncio.to_thread(self.model.check_draft, info)
        self._has_had_draft = True
