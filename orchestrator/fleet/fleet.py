"""The targets and drafts that one orchestrator uses. They may start in any order."""

import asyncio
import time
from collections.abc import Sequence
from typing import Any
from weakref import WeakValueDictionary

from orchestrator.fleet.catalog import Catalog, Pin
from orchestrator.fleet.draft_model import DraftModel
from orchestrator.fleet.link import Credentials
from orchestrator.fleet.pool import Pool
from orchestrator.fleet.replica import Replica
from orchestrator.fleet.served_model import ServedModel
from specserve import v1
from specserve.errors import SetupError, Unavailable

POLL_SECONDS = 0.02


class Fleet:
    def __init__(
        self,
        targets: Sequence[str],
        drafts: Sequence[str],
        credentials: Credentials,
        patience: float,
    ) -> None:
        self.patience = patience  # seconds that a request waits for a target
        self.is_closing = False
        # A version lasts while a replica or a stream has it.
        self._versions: WeakValueDictionary[tuple[str, str], ServedModel] = WeakValueDictionary()
        self._admitting = asyncio.Lock()
        self._has_had_target = False
        self.targets = Pool("Target", targets, credentials, self._admit_target)
        self.drafts = Pool("Draft", drafts, credentials, self._admit_draft)
        self.catalog = Catalog(self.targets)

    @property
    def replicas(self) -> list[Replica[Any]]:
        return [*self.targets.replicas, *self.drafts.replicas]

    async def served_model(self, pin: Pin) -> ServedModel:
        deadline = time.monotonic() + self.patience
        while (model := pin.choose()) is None:
            await self.wait_for_target(deadline)
        return model

    async def wait_for_target(self, deadline: float, model: ServedModel | None = None) -> None:
        self.check_open()
        if time.monotonic() >= deadline:
            wanted = f" to serve this request with {model}" if model else ""
            raise Unavailable(f"no target has been available for {self.patience:g} s{wanted}")
        await asyncio.sleep(POLL_SECONDS)

    def check_open(self) -> None:
        if self.is_closing:
            raise Unavailable("the orchestrator is shutting down, and its drain time has run out")

    def targets_for(self, model: ServedModel) -> list[Replica[ServedModel]]:
        return [replica for replica in self.targets.ready if replica.model is model]

    def drafts_for(self, model: ServedModel) -> list[Replica[DraftModel]]:
        """Lookup is for models with nothing better, since a draft model looks up too."""
        fitting = [r for r in self.drafts.ready if r.model and not r.model.misfit(model)]
        return [replica for replica in fitting if replica.info.model != "lookup"] or fitting

    def report_refusals(self) -> None:
        """Log each replica that is kept out. If that is every target, ever, the setup is wrong."""
        refusals = [replica.refusal for replica in self.targets.replicas if replica.refusal]
        expected = max(len(self.targets.replicas), len(self.targets.names))
        if not self._has_had_target and len(refusals) >= expected:
            raise SetupError(refusals[0])
        for replica in self.replicas:
            if replica.refusal:
                replica.complain(replica.refusal)
        models = self.catalog.in_service()
        for draft in self.drafts.ready:
            if draft.model and models and all(map(draft.model.misfit, models)):
                draft.complain(f"{draft} is not used: {draft.model.misfit(models[0])}")

    async def close(self) -> None:
        self.is_closing = True
        await self.targets.close()
        await self.drafts.close()

    async def _admit_target(self, info: v1.ModelInfoResponse) -> ServedModel:
        async with self._admitting:
            key = (info.model, info.fingerprint)
            model = self._versions.get(key) or await asyncio.to_thread(ServedModel, info)
            self._versions[key], self._has_had_target = model, True
        return model

    async def _admit_draft(self, info: v1.ModelInfoResponse) -> DraftModel:
        return await asyncio.to_thread(DraftModel, info)
