"""A draft that runs a model. It expands the batch's likeliest candidates, while that pays."""

import time
from concurrent.futures import Future

import numpy as np
from prometheus_client import CollectorRegistry

from draft_service.proposers import Budget, Proposer
from draft_service.trees import branches, expansion, growth, selection
from draft_service.trees.tables import Tables
from specserve.engine.checkpoint import Checkpoint
from specserve.engine.engine import Engine
from specserve.engine.job import Job
from specserve.engine.records import survey
from specserve.engine.sampling.ranker import CANDIDATES
from specserve.engine.sampling.sampler import Samples
from specserve.engine.scheduler import Spans
from specserve.engine.settings import ModelSettings
from specserve.estimates import follow
from specserve.protocol.limits import MAX_SUPPORT, MAX_TREE_NODES
from specserve.protocol.proposals import DISTRIBUTION


class ModelProposer(Engine, Proposer):
    def __init__(
        self, settings: ModelSettings, found: Future[Checkpoint], registry: CollectorRegistry
    ) -> None:
        super().__init__(settings, found, as_draft=True, registry=registry)
        self._row_ms = self._step_ms = 0.0

    def propose(
        self, job: Job, tables: Tables, gammas: np.ndarray, budgets: list[Budget]
    ) -> np.ndarray | None:
        records, slots = tables.records, job.slots
        growth.begin(tables, slots, gammas, True)
        (plans, count, q), room = needs(records, slots, gammas), gammas
        if plans:
            is_tree = records["is_planned"][slots] & records["is_coupled"][slots]
            room = np.where(is_tree, MAX_TREE_NODES, gammas)
        if plans and not tables.shared[0]["is_serial"]:
            self._choose(job, tables, budgets)  # what lookup expects can join the first step
            selection.commit(tables, slots)
        spans = self.schedule(job, room, (records["nodes"][slots] + 1) * (gammas > 0))

        held, deferred = slots.copy(), None  # how many, after the first step
        while samples := self._step(job, tables, spans, count):
            if q is not None:
                _keep_distributions(q, records, spans, samples)
            if deferred is None:
                deferred = len(job.deferred)
                for budget in budgets:
                    if budget.drafts_ahead and (own := slots[budget.entries]).min() >= 0:
                        budget.outcomes = branches.pin_outcomes(tables, own)
            if not self._choose(job, tables, budgets):
                break
            added = selection.commit(tables, slots)
            (entries,) = added.nonzero()
            spans = Spans(entries, slots[entries], added := added[entries], added)
        if deferred is not None and (late := job.deferred[deferred:]):
            # A drawn token may be what made their masks slow, so dropping it would be a bias.
            slots[late] = held[late]
            del job.deferred[deferred:]
        return q

    def _step(self, job: Job, tables: Tables, spans: Spans, count: int) -> Samples | None:
        passes, started = len(job.passes), time.perf_counter()
        if samples := self._sample(job, tables, spans, count):
            expansion.expand(tables, job.slots[spans.entries], spans.outputs, *samples[:3])
            reports = [report for _, report in job.passes[passes:]]
            if not any(report.prefill_rows for report in reports):
                # By the clock: a GPU's own time leaves out the host's, which the caller waits for.
                ms = (time.perf_counter() - started) * 1000
                rows = self.ops.fixed_rows + sum(report.rows for report in reports)
                self._row_ms = follow(self._row_ms, ms / rows)
                self._step_ms = self._row_ms * rows
        return samples

    def _sample(self, job: Job, tables: Tables, spans: Spans, count: int) -> Samples | None:
        return self.run(job, spans, count)

    def _choose(self, job: Job, tables: Tables, budgets: list[Budget]) -> bool:
        """Mark the next step's candidates, and say whether it is worth its time."""
        rows, gain, price = 0, 0.0, 0.0
        ends = time.perf_counter() + self._step_ms / 1000
        for budget in budgets:
            prices, millisecond = budget.prices, budget.millisecond
            if budget.drafts_ahead:  # time is free, and the prices are for one branch alone
                prices, millisecond = np.zeros(MAX_TREE_NODES), 0.0
            is_late = ends > budget.deadline or (budget.drafts_ahead and not budget.outcomes)
            slots, row_price = job.slots[budget.entries], millisecond * self._row_ms
            wanted, worth = selection.choose(tables, slots, prices, row_price, is_late)
            rows, price = rows + wanted, price + millisecond
            gain += np.inf if budget.drafts_ahead and wanted else worth
        return rows > 0 and gain > price * self._row_ms * (self.ops.fixed_rows + rows)


def needs(
    records: np.ndarray, slots: np.ndarray, gammas: np.ndarray
) -> tuple[bool, int, np.ndarray | None]:
    """Whether any session is planned, how many tokens to rank, and room for the p/q chains' q."""
    plans, has_q, samples_q = survey(records, slots)
    q = np.zeros((len(slots), gammas.max()), DISTRIBUTION) if has_q else None
    return plans, MAX_SUPPORT if samples_q else CANDIDATES if plans else 1, q


def _keep_distributions(q: np.ndarray, records: np.ndarray, spans: Spans, samples: Samples) -> None:
    (chains,) = (~records["is_coupled"][spans.slots] & (spans.outputs > 0)).nonzero()
    rows, count = spans.outputs.cumsum()[chains] - 1, samples.tokens.shape[1]
    entries, depths = spans.entries[chains], records["nodes"][spans.slots[chains]]
    q["tokens"][entries, depths, :count] = samples.tokens[rows]
    q["q"][entries, depths, :count] = samples.probabilities[rows]
