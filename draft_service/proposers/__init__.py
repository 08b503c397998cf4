"""Where draft tokens come from. Each proposer adds its candidates to the same trees."""

from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from draft_service.trees.tables import Tables
from specserve import v1
from specserve.engine.batcher import Backend
from specserve.engine.job import Job


@dataclass
class Budget:
    """What one caller's part of a job may spend."""

    entries: slice
    prices: np.ndarray  # of nodes, as in `v1.Prices`
    millisecond: float
    deadline: float
    drafts_ahead: bool  # its one entry has a pending proposal
    outcomes: list[int] = field(default_factory=list)  # the candidates that may end that round


class Proposer(Backend, Protocol):
    def update(self, job: Job) -> None:
        """Bring the job's sessions up to date."""

    def propose(
        self, job: Job, tables: Tables, gammas: np.ndarray, budgets: list[Budget]
    ) -> np.ndarray | None:
        """Add candidates. Returns the DISTRIBUTION of p/q chains, by entry and depth.

        With none, each token counts as certain.
        """

    def info(self, request: v1.ModelInfoRequest) -> v1.ModelInfoResponse: ...
