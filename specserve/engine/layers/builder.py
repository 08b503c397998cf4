"""What a layer needs while it is made from a transformers module."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from specserve.engine.kernels.ops import Ops
from specserve.engine.kernels.specs import Attention, Recurrence
from specserve.engine.layers.linear import Linear, pack, take
from specserve.engine.layers.taps import Taps
from specserve.engine.parallel.ranks import Ranks
from specserve.engine.weights.quantised import Quantised, Scales


@dataclass(frozen=True)
class Builder:
    ops: Ops
    ranks: Ranks
    device: torch.device
    dtype: torch.dtype  # of activations
    context_length: int
    progress: Callable[..., Any]
    is_mixture: bool = False
    # Each layer notes here what it wants cached.
    attention: list[Attention] = field(default_factory=list)
    recurrences: list[Recurrence] = field(default_factory=list)
    taps: Taps = field(default_factory=Taps)
    _angles: dict[Any, Tensor] = field(default_factory=dict)

    def beside(self, module: Any) -> "Builder":
        """For the device that it is on. A rank's weights are still on the host."""
        return replace(self, device=device_of(module)) if self.ranks.count == 1 else self

    def matrix(self, *parts: Linear) -> Any:
        return pack(self.ops, self.device, self.dtype, parts, self.is_mixture)

    def floats(self, values: Tensor) -> Tensor:
        return values.data.to(self.device, torch.float32, copy=True).contiguous()

    def table(self, embedding: Any) -> Any:
        """For `ops.gather`: untied from the output layer and from the checkpoint's file."""
        if (packed := getattr(embedding, "quantised", None)) is None:
            table = embedding.weight.data
            table = table.to(self.device, copy=table.is_cpu)
            embedding.weight = nn.Parameter(table, requires_grad=False)
            return table
        _check_table(packed)
        return self.ops.matrix(packed, None, self.device)

    def ends(self, embedding: Any, head: Any) -> tuple[Any, Any]:
        """The table of embeddings and the output layer. Tied and quantised, they are one."""
        if getattr(embedding, "quantised", None) is getattr(head, "quantised", False):
            _check_table(embedding.quantised)
            return (matrix := self.matrix(take(head))), matrix
        return self.table(embedding), self.matrix(take(head))

    def rotary(self, module: Any, *kind: str) -> Tensor:
        """transformers works out the angles, so every kind of rope scaling comes along."""
        if (key := (self.device, *kind)) not in self._angles:
            frequencies = getattr(module, "_".join([*kind, "inv_freq"]))
            positions = torch.arange(self.context_length, device=frequencies.device)[None]
            if hasattr(module, "mrope_section"):  # time, height and width are alike in a text
                positions = positions.expand(3, 1, -1)
            halves = module(frequencies.float(), positions, *kind)
            table = torch.cat([half[0, :, : len(frequencies)] for half in halves], dim=1)
            self._angles[key] = table.to(self.device)
        return self._angles[key]


def _check_table(packed: Quantised) -> None:
    if packed.scheme.scales not in (Scales.HALF, Scales.NESTED) or packed.order is not None:
        raise ValueError("its embeddings are quantised in a way that is not supported")


def device_of(module: Any) -> torch.device:
    """Where a module's weights are. Ask before they are taken."""
    device: torch.device = next(module.parameters()).device
    return device
