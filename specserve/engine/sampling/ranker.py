"""Runs the `rank` op on the logits of a pass, from fixed buffers so that it can be replayed."""

import functools
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from specserve.engine.kernels.ops import Filters, Ops, Ranking
from specserve.protocol import limits

Settings = tuple[float, int, float, float]  # temperature, top-k, top-p, min-p
_GREEDY = (0, 0, 1, 0)


class Ranker:
    def __init__(self, ops: Ops, logits: Tensor) -> None:
        self._ops, self._logits = ops, logits
        rows, entries = len(logits), len(logits) * limits.MAX_SUPPORT
        self._settings = logits.new_zeros((rows, 4))
        self._keys = logits.new_zeros(rows, dtype=torch.int64)
        self._tokens = logits.new_zeros(entries, dtype=torch.int64)
        self._floats = logits.new_zeros((3, entries))
        self._prepared = functools.lru_cache(256)(self._prepare)

    def rank(self, settings: Sequence[Settings], keys: Sequence[int], count: int) -> Ranking:
        """The best `count` tokens of the first rows. The next call overwrites the result."""
        rows = self._ops.pad_ranking(len(keys))
        spare = rows - len(keys)
        truncates = any(top_k or top_p < 1 for _, top_k, top_p, _ in settings)
        filters, ranking, replay = self._prepared(rows, count, truncates)
        self._ops.upload(np.array([*settings, *[_GREEDY] * spare], np.float32), filters.settings)
        self._ops.upload(np.array([*keys, *[0] * spare], np.int64), filters.keys)
        replay()
        return ranking

    def _prepare(
        self, rows: int, count: int, truncates: bool
    ) -> tuple[Filters, Ranking, Callable[[], None]]:
        filters = Filters(self._settings[:rows], self._keys[:rows], truncates)
        buffers = zip((self._tokens, *self._floats), (count, count, count, 3), strict=True)
        ranking = Ranking(*(buffer[: rows * width].view(rows, width) for buffer, width in buffers))
        rank = functools.partial(self._ops.rank, self._logits[:rows], filters, ranking)
        return filters, ranking, self._ops.capture(rank, self._ops.device)
