"""A mixture of experts. Each rank has a share of every expert, so all ranks have equal work."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from specserve.engine.kernels.specs import Activation, Groups
from specserve.engine.layers.builder import Builder
from specserve.engine.layers.forward import Forward
from specserve.engine.layers.linear import pack_experts, project_experts, take
from specserve.engine.layers.mlp import activate, take_share


def is_experts(module: Any) -> bool:
    """transformers' module for all the experts of a layer, of the kind that `Experts` can run."""
    return getattr(module, "has_gate", False) and not getattr(module, "has_post_expert_norm", False)


class Router:
    def __init__(
        self,
        build: Builder,
        module: Any,
        choices: int,
        normalises: bool = True,
        scales: Tensor | None = None,
    ) -> None:
        linear = take(module)
        self._matrix, self._experts = build.matrix(linear), linear.weight.shape[0]
        self._choices, self._normalises, self._scales = choices, normalises, scales

    def __call__(self, f: Forward, x: Tensor) -> tuple[Tensor, Tensor]:
        """The experts that each row chooses, and their weights."""
        scores = f.project(x, self._matrix, "scores", self._experts, torch.float32)
        chosen = f.buffer("chosen", self._choices, dtype=torch.int64)
        weights = f.buffer("weights", self._choices, dtype=torch.float32)
        f.ops.choose(scores, self._normalises, self._scales, chosen, weights)
        return chosen, weights


class Experts:
    """From a module that `loader/experts.py` has split. `between` stands for the activation."""

    def __init__(
        self, build: Builder, module: Any, between: Activation | Callable[[Tensor], Tensor]
    ) -> None:
        shares = [
            take_share(build, expert) for name, expert in module.named_children() if name.isdigit()
        ]
        self._count, self._inner = len(shares), shares[0][2].weight.shape[1]
        self._gate_up = pack_experts(build.ops, build.device, [share[:2] for share in shares])
        self._down = pack_experts(build.ops, build.device, [share[2:] for share in shares])
        self._between = between

    def __call__(
        self, f: Forward, x: Tensor, chosen: Tensor, weights: Tensor, out: Tensor, add: bool
    ) -> None:
        ops, choices = f.ops, chosen.shape[1]
        groups = Groups(
            f.buffer("places", choices, dtype=torch.int64),
            f.buffer("sources", 1, choices, torch.int64)[:, 0],
            f.buffer("starts", self._count + 1, dtype=torch.int64)[0],
        )
        ops.group(chosen, f.step, groups)
        ops.gather(x, groups.sources, out=(grouped := f.buffer("grouped", x.shape[1], choices)))
        gate_up = f.buffer("gate_up", 2 * self._inner, choices)
        project_experts(ops, grouped, self._gate_up, groups.starts, gate_up)
        if isinstance(self._between, Activation):
            gated = activate(f, gate_up, self._between, choices)
        else:
            gated = self._between(gate_up).contiguous()
        project_experts(ops, gated, self._down, groups.starts, out=grouped)
        ops.mix(grouped, groups.places, weights, out, add)


@dataclass(frozen=True)
class Mixture:
    router: Router
    experts: Experts

    def __call__(self, f: Forward, x: Tensor, out: Tensor, add: bool) -> None:
        self.experts(f, x, *self.router(f, x), out, add)
