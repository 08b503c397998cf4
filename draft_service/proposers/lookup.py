"""A draft with no model: it expects that the text will repeat itself."""

import contextlib

import numpy as np

from draft_service.proposers import Budget, Proposer
from draft_service.trees import growth
from draft_service.trees.tables import Tables
from specserve import v1
from specserve.engine.batcher import Turn
from specserve.engine.job import Job
from specserve.engine.sessions import Sessions
from specserve.engine.settings import LOOKUP

_CONTEXT_LENGTH = 2**20


class LookupProposer(Proposer):
    jobs_in_flight = 1

    def __init__(self) -> None:
        self.sessions, self.turn = Sessions(_CONTEXT_LENGTH, vocab_size=None), Turn()

    def thread(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def update(self, job: Job) -> None:
        self.sessions.update(job)

    def propose(self, job: Job, tables: Tables, gammas: np.ndarray, budgets: list[Budget]) -> None:
        growth.begin(tables, job.slots, gammas, False)

    def info(self, request: v1.ModelInfoRequest) -> v1.ModelInfoResponse:
        return v1.ModelInfoResponse(
            model=LOOKUP,
            fingerprint=LOOKUP,
            context_length=_CONTEXT_LENGTH,
            sessions=len(self.sessions.slots),
        )
