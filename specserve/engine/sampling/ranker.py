"""Runs the `rank` op on the logits of a pass, from fixed buffers so that it can be replayed."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from specserve.engine.kernels.ops import Filters, Ops, Ranking
from specserve.protocol import limits

CANDIDATES = 8  # of a draft model's best tokens, at each node
_PARTS = {"tokens": "i8", "scores": "f4", "probabilities": "f4"}


class Ranked(NamedTuple):
    ranking: Ranking
    packed: Tensor  # the bytes of its first three parts, so that they take one download
    layout: np.dtype

    def unpack(self, downloaded: np.ndarray, rows: int) -> list[np.ndarray]:
        parts = downloaded.view(self.layout)
        return [parts[name][0, :rows] for name in _PARTS]


class Ranker:
    def __init__(self, ops: Ops, logits: Tensor) -> None:
        self._ops, self._logits, rows = ops, logits, len(logits)
        # The caller fills in `settings` and `keys`, as `Filters` describes. They take one upload.
        self._filters = np.zeros(3 * rows, np.int64)
        self.keys = self._filters[:rows]
        self.settings = self._filters[rows:].view(np.float32).reshape(rows, 4)
        self._uploaded = logits.new_zeros(3 * rows, dtype=torch.int64)
        self._packed = logits.new_zeros(rows * limits.MAX_SUPPORT * 16, dtype=torch.uint8)
        self._normalisers = logits.new_zeros((rows, 3))
        self._prepared = functools.lru_cache(512)(self._prepare)

    def capture_all(self, counts: Sequence[int]) -> None:
        for variant in itertools.product(self._ops.ranking_rows, counts):
            self._prepared(*variant)

    def rank(self, rows: int, count: int) -> Ranked:
        """The best `count` tokens of at least the first `rows`. The next call overwrites them."""
        if (padded := self._ops.pad_ranking(max(1, rows))) > rows:
            self.settings[rows:padded] = (0, 0, 1, 0)
        ranked, replay = self._prepared(padded, count)
        self._ops.upload(self._filters, self._uploaded)
        replay()
        return ranked

    def _prepare(self, rows: int, count: int) -> tuple[Ranked, Callable[[], None]]:
        keys, settings = self._uploaded.tensor_split([len(self.keys)])
        filters = Filters(settings.view(torch.float32).view(-1, 4)[:rows], keys[:rows])
        layout = np.dtype([(name, kind, (rows, count)) for name, kind in _PARTS.items()])
        packed = self._packed[: layout.itemsize]
        tokens, floats = packed.chunk(2)
        scores, probabilities = floats.view(torch.float32).view(2, rows, count)
        tokens = tokens.view(torch.int64).view(rows, count)
        ranking = Ranking(tokens, scores, probabilities, self._normalisers[:rows])
        rank = functools.partial(self._ops.rank, self._logits[:rows], filters, ranking)
        return Ranked(ranking, packed, layout), self._ops.capture(rank, self._ops.device)
