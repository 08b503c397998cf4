"""Runs the `rank` op on the logits of a pass, from fixed buffers so that it can be replayed."""

import functools
import itertools
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from specserve.engine.kernels.ops import Filters, Ops, Ranking
from specserve.protocol import limits

CANDIDATES = 8  # of a draft model's best tokens, at each node


class Ranker:
    def __init__(self, ops: Ops, logits: Tensor) -> None:
        self._ops, self._logits = ops, logits
        rows, entries = len(logits), len(logits) * limits.MAX_SUPPORT
        # The caller fills these in, as `Filters` describes.
        self.settings, self.keys = np.zeros((rows, 4), np.float32), np.zeros(rows, np.int64)
        self._settings = logits.new_zeros((rows, 4))
        self._keys = logits.new_zeros(rows, dtype=torch.int64)
        self._tokens = logits.new_zeros(entries, dtype=torch.int64)
        self._floats = logits.new_zeros((3, entries))
        self._prepared = functools.lru_cache(512)(self._prepare)

    def capture_all(self, counts: Sequence[int]) -> None:
        for variant in itertools.product(self._ops.ranking_rows, counts):
            self._prepared(*variant)

    def rank(self, rows: int, count: int) -> Ranking:
        """The best `count` tokens of at least the first `rows`. The next call overwrites them."""
        if (padded := self._ops.pad_ranking(max(1, rows))) > rows:
            self.settings[rows:padded] = (0, 0, 1, 0)
        filters, ranking, replay = self._prepared(padded, count)
        self._ops.upload(self.settings[:padded], filters.settings)
        self._ops.upload(self.keys[:padded], filters.keys)
        replay()
        return ranking

    def _prepare(self, rows: int, count: int) -> tuple[Filters, Ranking, Callable[[], None]]:
        filters = Filters(self._settings[:rows], self._keys[:rows])
        buffers = zip((self._tokens, *self._floats), (count, count, count, 3), strict=True)
        ranking = Ranking(*(buffer[: rows * width].view(rows, width) for buffer, width in buffers))
        rank = functools.partial(self._ops.rank, self._logits[:rows], filters, ranking)
        return filters, ranking, self._ops.capture(rank, self._ops.device)
