"""The gated MLP. Each rank has a share of its inner width."""

from types import MappingProxyType
from typing import Any

from torch import Tensor

from specserve.engine.kernels.specs import GELU, SILU, Activation
from specserve.engine.layers.builder import Builder
from specserve.engine.layers.forward import Forward
from specserve.engine.layers.linear import Linear, project, take
from specserve.engine.weights.quantised import GROUP

ACTIVATIONS = MappingProxyType({"silu": SILU, "gelu_pytorch_tanh": GELU})


def take_share(build: Builder, module: Any) -> tuple[Linear, Linear, Linear]:
    gate, up, down = take(module.gate_proj), take(module.up_proj), take(module.down_proj)
    inner = down.weight.shape[1]
    own = build.ranks.share(inner, GROUP if inner >= GROUP * build.ranks.count else 1)
    return gate.rows(own), up.rows(own), down.columns(own)


def activate(f: Forward, gate_up: Tensor, activation: Activation, copies: int = 1) -> Tensor:
    gate, up = gate_up.chunk(2, dim=1)
    f.ops.gated(gate, up, activation, out := f.buffer("gated", up.shape[1], copies))
    return out


class Mlp:
    def __init__(self, build: Builder, module: Any, activation: Activation) -> None:
        gate, up, down = take_share(build, module)
        self._inner, self._activation = down.weight.shape[1], activation
        self._gate_up, self._down = build.matrix(gate, up), build.matrix(down)

    def __call__(self, f: Forward, x: Tensor, out: Tensor, add: bool) -> None:
        gate_up = f.project(x, self._gate_up, "gate_up", 2 * self._inner)
        project(f.ops, activate(f, gate_up, self._activation), self._down, out, add)
