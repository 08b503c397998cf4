"""Stand-ins for transformers' modules that hold most of the weights. They run on the engine's ops.

A projection's outputs are shared among the ranks and then put together, which suits any model.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from specserve.engine.layers.builder import Builder
from specserve.engine.layers.experts import Experts
from specserve.engine.layers.forward import Forward
from specserve.engine.layers.linear import project, take

Current = Callable[[], Mapping[torch.device, Forward]]  # gives the pass that is being run


class Projection(nn.Module):
    def __init__(self, build: Builder, module: Any, dtype: torch.dtype) -> None:
        super().__init__()
        linear = take(module)
        self._outputs = linear.weight.shape[0]
        self._is_shared = build.ranks.count > 1 and self._outputs >= 32 * build.ranks.count
        self._own = build.ranks.share(self._outputs, 32) if self._is_shared else slice(None)
        self._build, self._matrix, self._dtype = build, build.matrix(linear.rows(self._own)), dtype
        # Models ask for its type and device.
        self.weight = torch.empty((), dtype=build.dtype, device=build.device)

    def forward(self, x: Tensor) -> Tensor:
        x = x.to(self.weight)
        make = x.new_zeros if self._is_shared else x.new_empty
        out = make((*x.shape[:-1], self._outputs), dtype=self._dtype)
        if out.numel():
            rows = x.reshape(-1, x.shape[-1]).contiguous()
            project(self._build.ops, rows, self._matrix, out.view(-1, self._outputs)[:, self._own])
            if self._is_shared:
                self._build.ranks.add_up(out)
        return out


class GroupedExperts(nn.Module):
    def __init__(self, build: Builder, module: Any, current: Current) -> None:
        super().__init__()

        def between(gate_up: Tensor) -> Any:
            if not module.is_concatenated:
                gate_up = gate_up.unflatten(1, (2, -1)).mT.flatten(1)
            return module._apply_gate(gate_up)

        self._experts, self._device, self._current = (
            Experts(build, module, between),
            build.device,
            current,
        )

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        f, x = self._current()[self._device], hidden_states.contiguous()
        choices = top_k_index.long().contiguous(), top_k_weights.float().contiguous()
        self._experts(f, x, *choices, out := torch.empty_like(x), add=False)
        f.add_up(out)
        return out
