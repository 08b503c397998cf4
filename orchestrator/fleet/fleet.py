"""The targets and drafts that one orchestrator uses. They may start in any order."""

import asyncio
import itertools
import time
from collections.abc import Sequence
from typing import Any
from weakref import WeakValueDictionary

from orchestrator.fleet import pairing
from orchestrator.fleet.catalog import Catalog, Pin
from orchestrator.fleet.draft_model import DraftModel, Kind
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
        self._pairing: set[asyncio.Task[None]] = set()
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

    def drafts_for(
        self, model: ServedModel, gives_states: bool = True
    ) -> list[Replica[DraftModel]]:
        """Those of the best kind that fit it. Not all of its targets need give hidden states."""
        kinds = {r: r.model.fit(model).kind for r in self.drafts.ready if r.model}
        usable = (kind for kind in kinds.values() if gives_states or kind != Kind.HEAD)
        best = max(usable, default=Kind.UNFIT)
        return [replica for replica, kind in kinds.items() if kind == best != Kind.UNFIT]

    def pair(self) -> bool:
        """Prepare drafts and targets for each other, before a request needs that. True if done."""
        for draft, model in itertools.product(self.drafts.ready, self.catalog.in_service()):
            self._pairing |= {*pairing.start(draft, model, self.targets_for(model))}
        self._pairing = {task for task in self._pairing if not task.done()}
        return not self._pairing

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
            reasons = [draft.model.fit(model).refusal for model in models if draft.model]
            if reasons and all(reasons):
                draft.complain(f"{draft} is not used: {reasons[0]}")

    async def close(self) -> None:
        self.is_closing = True
        await self.targets.close()
        await self.drafts.close()

    async def _admit_target(self, info: v1.ModelInfoResponse) -> ServedModel:
        async with self._admitting:
            key = (info.model, info.fingerprint)
            model = self._versions.get(key) or await asyncio.to_thread(ServedModel, info)
            self._versions[key], self._has_had_target = model, True
        if info.hidden_size and not model.hidden_size:  # the first of its targets that heads fit
            model.hidden_size, model.layer_count = info.hidden_size, info.layer_count
            for draft in filter(None, [replica.model for replica in self.drafts.replicas]):
                draft.forget_targets()
        return model

    async def _admit_draft(self, info: v1.ModelInfoResponse) -> DraftModel:
        return await asyncio.to_thread(DraftModel, info)
