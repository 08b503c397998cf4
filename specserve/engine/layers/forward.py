"""What a layer works with during a pass, on one device."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor

from specserve.engine.cache.storage import Storage
from specserve.engine.kernels.ops import Ops
from specserve.engine.kernels.step import Step
from specserve.engine.layers.linear import project
from specserve.engine.parallel.ranks import Ranks


@dataclass(frozen=True)
class Forward:
    ops: Ops
    ranks: Ranks
    step: Step
    storage: Storage
    dtype: torch.dtype
    memory: dict[Any, Tensor]  # the device's buffers, which all layers and all shapes share
    _views: dict[Any, Tensor] = field(default_factory=dict)  # slicing takes microseconds

    def buffer(self, name: str, width: int, copies: int = 1, dtype: Any = None) -> Tensor:
        """[rows * copies, width]. It is made in the run that comes before the first capture."""
        if (key := (name, width, copies, dtype)) not in self._views:
            if key not in self.memory:
                shape, device = (self.ops.max_rows * copies, width), self.step.rows.device
                self.memory[key] = self.ops.allocate(shape, dtype or self.dtype, device)
            self._views[key] = self.memory[key][: len(self.step.rows) * copies]
        return self._views[key]

    def leading(self, count: int) -> "Forward":
        """A pass of only the first rows, for layers that look at each row alone."""
        return replace(self, step=self.step._replace(rows=self.step.rows[:count]), _views={})

    def project(self, x: Tensor, matrix: Any, name: str, width: int, dtype: Any = None) -> Tensor:
        project(self.ops, x, matrix, out := self.buffer(name, width, dtype=dtype))
        return out

    def add_up(self, x: Tensor) -> None:
        """Over all ranks."""
        if self.ranks.count > 1:
            self.ops.include(partial(self.ranks.add_up, x))


class Part(Protocol):
    def __call__(self, f: Forward, x: Tensor, out: Tensor, add: bool) -> None:
        """Write this rank's share of the result into `out`, or `add` it."""


Layer = Callable[[Forward, Tensor], None]  # changes the hidden state in place
