"""Runs the model over spans of sessions, and keeps their KV cache."""

from collections.abc import Callable
from typing import Any

import numpy as np

from specserve.engine.cache.kv_cache import KvCache
from specserve.engine.cache.storage import FULL, STATE, WINDOW
from specserve.engine.compiling import compiled
from specserve.engine.executor import Executor
from specserve.engine.kernels.step import Shape
from specserve.engine.scheduler import DECODE_BACKLOG
from specserve.engine.sessions import Sessions


class Runner:
    def __init__(self, executor: Executor, usable_vocab_size: int | None = None) -> None:
        self.executor, self.ops, model = executor, executor.ops, executor.model
        self.context_length = executor.context_length
        self.sessions = Sessions(self.context_length, None if model.is_draft else model.vocab_size)
        self.cache = KvCache(self.sessions, self.ops, executor.sizes, executor.move)
        self.pool = self.cache.pool
        self.logits = executor.logits[:, :usable_vocab_size]  # of the last pass

    def fit(self, rows: np.ndarray, outputs: np.ndarray) -> tuple[int, int, Shape]:
        """How many leading spans fit in a pass, how many of its rows are prefill, and its shape."""
        count, prefill, *sizes = _fit(rows, outputs, self.ops.max_rows, self.ops.block_rows)
        return count, prefill, Shape(*sizes)

    def prepare(
        self, shape: Shape, slots: np.ndarray, rows: np.ndarray, outputs: np.ndarray
    ) -> Callable[[], object]:
        """A function that makes the pass. The wanted rows of logits then lead `logits`."""
        shape, sessions, cache = self.ops.pad(shape), self.sessions, self.cache
        cache.before_pass(slots, rows)
        tables = (sessions.records, sessions.tokens, cache.all_tables)
        step = self.executor.steps.write(shape, *tables, slots, rows, outputs)
        return self.executor.prepare(shape, step)

    def record_shapes(self) -> None:
        """All that are too slow to record when they come."""
        for shape in (*self.ops.shapes, *self.ops.usual_shapes):
            self.executor.record(self.ops.pad(shape))

    def warm_up(self) -> None:
        """It also compiles what moves slots, so the cache must be empty."""
        self.record_shapes()
        for tier in (FULL, WINDOW, STATE):
            self.executor.move(tier, np.array([[0], [1]]))


@compiled
def _fit(counts: Any, wanted: Any, max_rows: int, block_rows: int) -> Any:
    spans = prefill = rows = blocks = outputs = 0
    while spans < len(counts) and rows + counts[spans] <= max_rows:
        rows, outputs = rows + counts[spans], outputs + wanted[spans]
        blocks += (counts[spans] + block_rows - 1) // block_rows
        if not wanted[spans] or counts[spans] - wanted[spans] > DECODE_BACKLOG:
            prefill += counts[spans] - wanted[spans]
        spans += 1
    return spans, prefill, rows, blocks, outputs
