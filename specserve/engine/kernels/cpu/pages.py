"""The memory of a KV cache on a CPU. `cache.py` has the layout of a page."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from specserve.engine.kernels.cpu import cache
from specserve.engine.kernels.cpu.machine import PANEL
from specserve.engine.kernels.cpu.memory import ELEMENT_TYPES, allocate
from specserve.engine.kernels.specs import Attention


class CpuCache:
    def __init__(
        self, layers: Sequence[Attention], pages: int, dtype: torch.dtype, run: Callable[..., None]
    ) -> None:
        self._layers, self._run = [spec.layer for spec in layers], run
        self._head_dim = head_dim = layers[0].head_dim
        elements = (head_dim + -head_dim % PANEL) * PANEL
        # Page by page, so that only pages in use take memory. The gap after each keeps one head's
        # pages out of the same sets of the processor's cache.
        shape = (2, len(layers), layers[0].kv_heads, elements)
        storage = allocate((pages, math.prod(shape) + elements), dtype)
        self._pages = storage[:, :-elements].unflatten(1, shape)

    def layout(self, layer: int) -> dict[str, Any]:
        pages = self._pages
        keys, values = pages[0, :, self._layers.index(layer)]
        return {
            "keys": keys,
            "values": values,
            "element_type": ELEMENT_TYPES[pages.dtype],
            "page_bytes": pages.stride(0) * pages.itemsize,
            "head_bytes": pages.stride(3) * pages.itemsize,
            "kv_heads": pages.shape[3],
            "head_dim": self._head_dim,
        }

    def move(self, pairs: np.ndarray) -> None:
        given = {"pairs": torch.from_numpy(pairs).contiguous(), "pair_count": pairs.shape[1]}
        self._run(cache.move, len(self._layers), **given, **self.layout(self._layers[0]))
