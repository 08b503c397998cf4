"""Norms, and the two ways in which a part joins the hidden state."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from specserve.engine.layers.builder import Builder
from specserve.engine.layers.forward import Forward, Part


class Norm(NamedTuple):
    weight: Tensor
    eps: float

    def of(self, f: Forward, x: Tensor) -> Tensor:
        f.ops.rms_norm(x, *self, out := f.buffer("normed", x.shape[1]))
        return out


def norm(build: Builder, module: Any, offset: float = 0) -> Norm:
    """Some families store their weights less an `offset` of 1."""
    eps = module.eps if hasattr(module, "eps") else module.variance_epsilon
    return Norm(build.floats(module.weight) + offset, eps)


@dataclass(frozen=True)
class PreNorm:
    """hidden += part(norm(hidden))"""

    norm: Norm
    part: Part

    def __call__(self, f: Forward, hidden: Tensor) -> None:
        self.part(f, self.norm.of(f, hidden), hidden, add=f.ranks.is_first)
        f.add_up(hidden)


@dataclass(frozen=True)
class Sandwich:
    """out += after(part(before(x))), where `out` is `x` unless it is given."""

    before: Norm | None
    part: Part
    after: Norm

    def __call__(self, f: Forward, x: Tensor, out: Tensor | None = None, add: bool = True) -> None:
        branch = f.buffer("branch", x.shape[1])
        self.part(f, self.before.of(f, x) if self.before else x, branch, add=False)
        f.add_up(branch)
        f.ops.rms_norm(branch, *self.after, x if out is None else out, add)
