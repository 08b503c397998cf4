"""A draft that runs a head, on the hidden states that come with its tokens."""

from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import numpy as np
from prometheus_client import CollectorRegistry

from draft_service.heads.loader import load_head
from draft_service.heads.parts import Parts
from draft_service.proposers import Budget
from draft_service.proposers.model import ModelProposer
from draft_service.trees.tables import Tables
from specserve import v1
from specserve.engine.checkpoint import Checkpoint
from specserve.engine.job import Job
from specserve.engine.loader import LoadedModel
from specserve.engine.settings import ModelSettings
from specserve.errors import InvalidRequest
from specserve.protocol.hidden_states import StateLog

_NAN = 0x7FC0  # in bfloat16


class HeadProposer(ModelProposer):
    network: Callable[[Parts], Any]

    def __init__(
        self, settings: ModelSettings, found: Future[Checkpoint], registry: CollectorRegistry
    ) -> None:
        super().__init__(settings, found, registry)
        self.jobs_in_flight = 1  # a round keeps its outputs in the network
        self._logs: dict[int, StateLog] = {}
        self.sessions.on_open.append(self._open)
        self.sessions.on_release.append(self._logs.__delitem__)

    def update(self, job: Job) -> None:
        super().update(job)
        for call in job.calls:
            for states in call.request.states:
                if (slot := job.slots[entry := call.entries.start + states.entry]) < 0:
                    continue
                if len(rows := states.rows) % (size := self._logs[slot].row_bytes):
                    job.fail(entry, InvalidRequest(f"states must have {size} bytes for each token"))
                else:
                    self._logs[slot].add(states.start, rows)

    def propose(
        self, job: Job, tables: Tables, gammas: np.ndarray, budgets: list[Budget]
    ) -> np.ndarray | None:
        records, slots = tables.records, job.slots[job.slots >= 0]
        records["nodes"][slots] = 0  # a pending proposal is of no use without its states
        try:
            return self._draft(job, tables, gammas, budgets)
        finally:  # a draft token that is kept must be computed again, from the target's state
            records["nodes"][slots] = 0
            computed = np.minimum(records["computed"][slots], records["length"][slots])
            records["computed"][slots] = computed

    def info(self, request: v1.ModelInfoRequest) -> v1.ModelInfoResponse:
        (info := super().info(request)).MergeFrom(self._needs)
        return info

    def _draft(
        self, job: Job, tables: Tables, gammas: np.ndarray, budgets: list[Budget]
    ) -> np.ndarray | None:
        return super().propose(job, tables, gammas, budgets)

    def _feed(self, slots: np.ndarray, counts: np.ndarray) -> None:
        """The states of the sessions' next tokens. NaN hides a token that has none."""
        width, row = len(self._needs.hidden_layers) * self._needs.hidden_size, 0
        states, starts = (
            np.full((counts.sum(), width), _NAN, np.int16),
            self.sessions.records["computed"],
        )
        for slot, start, count in zip(
            slots.tolist(), starts[slots].tolist(), counts.tolist(), strict=True
        ):
            first, rows = self._logs[slot].read(start, start + count)
            known = np.frombuffer(rows, np.int16).reshape(-1, width)
            states[row + first - start :][: len(known)], row = known, row + count
            self._logs[slot].drop_before(start + count - 1)  # the last may be computed again
        self.head.feed(states)

    def _open(self, slot: int, opening: v1.Opening) -> None:
        self._logs[slot] = StateLog(tuple(self._needs.hidden_layers), self._needs.hidden_size)

    def _load(
        self, settings: ModelSettings, as_draft: bool, found: Future[Checkpoint]
    ) -> LoadedModel:
        loaded, head, self._needs = load_head(
            type(self).network, settings, self.ops, found.result()
        )
        self.head: Any = head
        return loaded
