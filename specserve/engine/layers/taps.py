"""Keeps the hidden state as it enters some layers, for a head to draft from."""

from functools import partial

import torch
from torch import Tensor

from specserve.engine.kernels.ops import Ops
from specserve.engine.layers.forward import Forward


class Taps:
    """With no layers chosen, a pass has no trace of them."""

    def __init__(self) -> None:
        self.hidden_size = self.layer_count = 0  # unless the network offers them
        self.layers: list[int] = []
        self.states = torch.empty(0)  # of the last pass: [rows, layers, hidden size]

    def choose(self, ops: Ops, layers: list[int]) -> None:
        shape = (ops.max_rows, len(layers), self.hidden_size)
        self.layers, self.states = layers, ops.allocate(shape, torch.bfloat16, ops.device)

    def copy(self, layer: int, f: Forward, hidden: Tensor) -> None:
        if layer in self.layers:
            own = self.states[: len(hidden), self.layers.index(layer)]
            f.ops.include(partial(own.copy_, hidden))
