"""The tensors of the cache, in three tiers: all keys, a window's keys, and recurrent states."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from specserve.engine.kernels.ops import Cache, Ops
from specserve.engine.kernels.specs import Attention, Recurrence
from specserve.engine.kernels.step import Step
from specserve.protocol.limits import MAX_TREE_NODES

FULL, WINDOW, STATE = "full", "window", "state"
LOG_ENTRIES = MAX_TREE_NODES + 1  # each node, and then the last token


class Sizes(NamedTuple):
    pages: int
    window_pages: int = 0
    states: int = 0
    window: int = 0  # layers that see no further back than this use the window's pages
    idle_share: float = 1.0  # of each tier, that may hold prefixes which no session uses

    def tier(self, spec: Attention) -> str:
        return WINDOW if 0 < spec.window <= self.window else FULL


class _States:
    """Recurrent layers of one shape on one device."""

    def __init__(
        self, ops: Ops, layers: Sequence[Recurrence], slots: int, dtype: torch.dtype
    ) -> None:
        spec, shape = layers[0], (slots, len(layers), layers[0].heads)
        self._states = ops.allocate((*shape, spec.state_size), torch.float32, spec.device)
        # By entry first, so that on a CPU the entries that no tree reaches take no memory.
        log = ops.allocate((LOG_ENTRIES, *shape, spec.channels + 2), dtype, spec.device)
        self.layers = {s.layer: (self._states[:, i], log[:, :, i]) for i, s in enumerate(layers)}

    def move(self, pairs: np.ndarray) -> None:
        for source, destination in pairs.T.tolist():
            self._states[destination] = self._states[source]


class Storage:
    def __init__(
        self,
        ops: Ops,
        attention: Sequence[Attention],
        recurrences: Sequence[Recurrence],
        sizes: Sizes,
        dtype: torch.dtype,
    ) -> None:
        self._ops, self._sizes = ops, sizes
        self._tiers: dict[str, list[Cache]] = {FULL: [], WINDOW: [], STATE: []}
        self._of_layer: dict[int, Any] = {}

        def kind(spec: Attention) -> tuple[str, int, int]:
            return sizes.tier(spec), spec.kv_heads, spec.head_dim

        for (tier, _, _), run in groupby(sorted(attention, key=kind), kind):
            pages = sizes.pages if tier == FULL else sizes.window_pages
            self._tiers[tier].append(cache := ops.cache(layers := [*run], pages, dtype))
            self._of_layer |= {spec.layer: cache for spec in layers}
        for _, local in groupby(recurrences, lambda spec: spec.device):
            states = _States(ops, [*local], sizes.states, ops.activation_dtype(dtype))
            self._tiers[STATE].append(states)
            self._of_layer |= states.layers

    def attend(self, qkv: Tensor, spec: Attention, step: Step, out: Tensor) -> None:
        own = step.windowed if step.windowed and self._sizes.tier(spec) == WINDOW else step
        self._ops.attention(qkv, spec, self._of_layer[spec.layer], own, out)

    def recur(self, x: Tensor, spec: Recurrence, step: Step, out: Tensor) -> None:
        states, log = self._of_layer[spec.layer]
        self._ops.recur(x, spec, states, log, step, out)

    def move(self, tier: str, pairs: np.ndarray) -> None:
        for cache in self._tiers[tier]:
            cache.move(pairs)
