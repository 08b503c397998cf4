"""Drafts with a DFlash head, whose one pass gives the likely tokens at every depth."""

from collections.abc import Callable

import numpy as np

from draft_service.heads.dflash import DFlash
from draft_service.proposers import Budget
from draft_service.proposers.head import HeadProposer
from draft_service.proposers.model import needs
from draft_service.trees import expansion, growth
from draft_service.trees.tables import Tables
from specserve.engine.job import Job
from specserve.engine.kernels.step import Shape
from specserve.engine.scheduler import Spans


class DFlashProposer(HeadProposer):
    network = DFlash
    head: DFlash

    def _draft(
        self, job: Job, tables: Tables, gammas: np.ndarray, budgets: list[Budget]
    ) -> np.ndarray | None:
        records, size = tables.records, self.head.block_size
        growth.begin(tables, job.slots, gammas, True)
        _, count, q = needs(records, job.slots, gammas)
        fits = records["length"][job.slots] + size <= self.runner.context_length
        drafts = (gammas > 0) & fits & (job.slots >= 0)
        self._plant_blocks(job.slots[drafts])
        spans = self.schedule(job, drafts * size, drafts * self.head.depth)
        if not (samples := self.run(job, spans, count)):
            return q

        bars = np.zeros(job.size)
        for budget in budgets:  # the mean price of a node
            bars[budget.entries] = (
                budget.prices[-1] / len(budget.prices) if len(budget.prices) else 1
            )
        slots = job.slots[spans.entries]
        expansion.spread(tables, slots, spans.outputs, *samples[:3], bars[spans.entries])
        if q is not None:
            entries, depth = spans.entries[spans.outputs > 0], self.head.depth
            for name, values in (("tokens", samples.tokens), ("q", samples.probabilities)):
                by_depth = values.reshape(len(entries), depth, count)[:, : q.shape[1]]
                q[name][entries, :depth, :count] = by_depth
        return q

    def _plant_blocks(self, slots: np.ndarray) -> None:
        """A chain of the last token again, and then mask tokens."""
        records, nodes = self.sessions.records, np.arange(size := self.head.block_size)
        records["nodes"][slots], records["tree"][slots, :size] = size, self.head.mask_token
        records["tree"][slots, 0] = self.sessions.tokens[slots, records["length"][slots] - 1]
        records["parents"][slots, :size], records["depths"][slots, :size] = nodes - 1, nodes + 1
        records["lineages"][slots, :size] = (2 << nodes) - 1

    def _prepare(self, job: Job, shape: Shape, spans: Spans) -> Callable[[], object]:
        """Two passes: one reads the new tokens, and the other fills in the blocks."""
        runner, records, has_block = self.runner, self.sessions.records, spans.outputs > 0
        blocks, slots = has_block * self.head.block_size, spans.slots[has_block]

        def run(slots: np.ndarray, rows: np.ndarray, outputs: np.ndarray) -> None:
            runner.prepare(runner.fit(rows, outputs)[-1], slots, rows, outputs)()

        def both() -> None:
            self._feed(spans.slots, spans.rows - blocks)
            run(spans.slots, spans.rows - blocks, 0 * blocks)
            if len(slots):
                run(slots, blocks[has_block], spans.outputs[has_block])
            # The sampler takes the outputs for those of the root and of a chain.
            records["nodes"][slots] = self.head.depth - 1
            records["tree"][slots, 0] = self.head.mask_token

        return both
