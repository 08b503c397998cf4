"""What a layer works with during a pass, on one device."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor

from specserve.engine.cache.storage import Storage
from specserve.engine.kernels.ops import Ops
from specserve.engine.kernels.specs import Attention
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
    whole: "Forward | None" = None  # if this has only the rows whose logits are wanted
    _views: dict[Any, Tensor] = field(default_factory=dict)  # slicing takes microseconds

    def buffer(self, name: str, width: int, copies: int = 1, dtype: Any = None) -> Tensor:
        """[rows * copies, width]. It is made in the run that comes before the first capture."""
        if (key := (name, width, copies, dtype)) not in self._views:
            if key not in self.memory:
                shape, device = (self.ops.max_rows * copies, width), self.step.rows.device
                self.memory[key] = self.ops.allocate(shape, dtype or self.dtype, device)
            self._views[key] = self.memory[key][: len(self.step.rows) * copies]
        return self._views[key]

    def narrowed(self) -> "Forward":
        """A pass of only the rows whose logits are wanted, for layers that store nothing."""
        step = self.step._replace(rows=self.step.rows[: len(self.step.outputs)])
        return replace(self, step=step, whole=self, _views={})

    def earlier(self, name: str, width: int) -> Tensor:
        """This pass's rows of a buffer that was written before any narrowing."""
        if not self.whole:
            return self.buffer(name, width)
        own = self.buffer(f"wanted {name}", width)
        self.ops.gather(self.whole.buffer(name, width), self.step.outputs, out=own)
        return own

    def attend(self, qkv: Tensor, spec: Attention) -> Tensor:
        whole, width = self.whole or self, spec.heads * spec.head_dim
        if self.whole:  # a query must stand in its own row. What the others give is dropped.
            spread = whole.buffer("spread", qkv.shape[1])
            self.ops.include(partial(spread.index_copy_, 0, self.step.outputs, qkv))
            qkv = spread
        self.storage.attend(qkv, spec, whole.step, whole.buffer("mixed", width))
        return self.earlier("mixed", width)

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
