"""Where draft tokens come from. Each proposer adds its candidates to the same trees."""

from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from draft_service.trees.tables import Tables
from specserve import v1
from specserve.engine.batcher import Backend
from specserve.engine.job import Job
from specserve.errors import InvalidRequest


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

        Where there is none, or it is empty, each token counts as certain.
        """

    def introduce(self, tokenizer: bytes) -> bytes:
        """As in `v1.IntroduceRequest` and its response. Any thread may call it."""
        raise InvalidRequest("this draft cannot translate")

    def info(self, request: v1.ModelInfoRequest) -> v1.ModelInfoResponse: ...
