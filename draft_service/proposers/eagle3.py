"""Drafts with an EAGLE-3 head, step by step as with a model."""

import functools
from collections.abc import Callable

import numpy as np

from draft_service.heads.eagle3 import Eagle3
from draft_service.proposers import Budget
from draft_service.proposers.head import HeadProposer
from draft_service.trees.tables import Tables
from specserve.engine.job import Job
from specserve.engine.kernels.step import Shape
from specserve.engine.scheduler import Spans
from specserve.protocol.limits import MAX_SESSIONS, MAX_TREE_NODES


class Eagle3Proposer(HeadProposer):
    network = Eagle3
    head: Eagle3

    @functools.cached_property
    def _places(self) -> np.ndarray:
        """Where the head keeps this round's output for each session's root, and for each node."""
        return np.zeros((MAX_SESSIONS, MAX_TREE_NODES + 1), np.int64)

    def _draft(
        self, job: Job, tables: Tables, gammas: np.ndarray, budgets: list[Budget]
    ) -> np.ndarray | None:
        tables.shared["is_serial"] = True
        self._used = 1
        return super()._draft(job, tables, gammas, budgets)

    def _prepare(self, job: Job, shape: Shape, spans: Spans) -> Callable[[], object]:
        records, first, count = self.sessions.records, self._used, shape.outputs
        slots = spans.slots.repeat(spans.outputs)
        nodes = (records["nodes"][spans.slots] - spans.outputs.cumsum()).repeat(spans.outputs)
        nodes += np.arange(count)
        if records["nodes"][spans.slots[0]]:
            self.head.follow(self._places[slots, records["parents"][slots, nodes] + 1])
        else:
            self._feed(spans.slots, spans.rows)
        forward = super()._prepare(job, shape, spans)
        if not count or first + count > len(self.head.outputs):  # their branches then end
            self._places[slots, nodes + 1] = 0
            return forward
        self._places[slots, nodes + 1], self._used = first + np.arange(count), first + count

        def run() -> None:
            forward()
            self.head.keep(first, count)

        return run
