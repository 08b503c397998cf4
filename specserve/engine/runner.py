"""Runs the model over spans of sessions, and keeps their KV cache."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from specserve.engine.cache.kv_cache import KvCache
from specserve.engine.cache.pages import PagePool
from specserve.engine.compiling import compiled
from specserve.engine.kernels.ops import Ops
from specserve.engine.kernels.step import Shape
from specserve.engine.loader import LoadedModel
from specserve.engine.scheduler import DECODE_BACKLOG
from specserve.engine.sessions import Sessions
from specserve.engine.step_buffer import StepBuffer
from specserve.errors import SetupError
from specserve.protocol import limits

_SHAPES_REMEMBERED = 256


class Runner:
    def __init__(self, loaded: LoadedModel, ops: Ops, pages: int) -> None:
        slots = pages * ops.page_size
        self.context_length = min(loaded.context_length, slots - limits.MAX_TREE_NODES)
        if self.context_length < 2:
            raise SetupError(f"too little memory is left for the cache of {loaded.name}")
        self.ops, self._model = ops, loaded.model
        self._width = loaded.vocab_size
        self.pool = PagePool(pages, ops.page_size)
        self.storage = ops.cache(loaded.model.attention, pages, loaded.dtype)
        self.sessions = Sessions(self.context_length, None if loaded.is_draft else self._width)
        self.cache = KvCache(self.sessions, self.pool, self.storage.move)

        devices = {ops.device, *(spec.device for spec in loaded.model.attention)}
        self._steps = StepBuffer(ops, devices, self.context_length + limits.MAX_TREE_NODES)
        self._logits = torch.zeros((ops.max_rows, self._width), device=ops.device)
        self.logits = self._logits[:, : loaded.usable_vocab_size]  # of the last pass
        self._recording = functools.lru_cache(_SHAPES_REMEMBERED)(self._record)

    def fit(self, rows: np.ndarray, outputs: np.ndarray) -> tuple[int, int, Shape]:
        """How many leading spans fit in a pass, how many of its rows are prefill, and its shape."""
        count, prefill, *sizes = _fit(rows, outputs, self.ops.max_rows, self.ops.block_rows)
        return count, prefill, Shape(*sizes)

    def prepare(
        self, shape: Shape, slots: np.ndarray, rows: np.ndarray, outputs: np.ndarray
    ) -> Callable[[], object]:
        """A function that makes the pass. The wanted rows of logits then lead `logits`."""
        shape, sessions = self.ops.pad(shape), self.sessions
        tables = (sessions.records, sessions.tokens, self.cache.tables)
        self._steps.write(shape, self._width, *tables, slots, rows, outputs)
        return self._recording(shape)

    def capture_all(self) -> None:
        """Record every shape that is slow to record, over rows of padding."""
        nothing = np.zeros(0, np.int64)
        for shape in (*self.ops.shapes, *self.ops.usual_shapes):
            self.prepare(shape, nothing, nothing, nothing)

    def _record(self, shape: Shape) -> Callable[[], None]:
        logits: Tensor = self._logits[: shape.outputs]
        return self._model.prepare(self._steps.views(shape), self.storage, logits)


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
