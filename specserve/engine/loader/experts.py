"""Splits a layer's experts into projections, which can be quantised and shared like any other.

transformers holds them as a few tensors of three dimensions; most checkpoints do not.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from specserve.engine.layers.experts import is_experts

_FUSED = ("gate_up_proj", "gate_up_proj_bias", "down_proj", "down_proj_bias")


def split(source: Any, tensors: dict[str, Any]) -> None:
    """In the model, and under the same new names in `tensors`. The parts are views."""
    for path, module in list(source.named_modules()):
        for name in (n for n in _FUSED if is_experts(module) and n in module._parameters):
            for own, part in _parts(module, name, module._parameters.pop(name).data):
                _give(module, own, part)
            if (fused := tensors.pop(f"{path}.{name}", None)) is not None:
                tensors |= {f"{path}.{own}": part for own, part in _parts(module, name, fused)}


def _parts(module: Any, name: str, fused: Tensor) -> Iterator[tuple[str, Tensor]]:
    leaf = "bias" if name.endswith("bias") else "weight"
    for index, expert in enumerate(
        fused.mT if module.is_transposed and leaf == "weight" else fused
    ):
        if name.startswith("down"):
            yield f"{index}.down_proj.{leaf}", expert
        else:
            gate, up = expert.chunk(2) if module.is_concatenated else (expert[::2], expert[1::2])
            yield from ((f"{index}.gate_proj.{leaf}", gate), (f"{index}.up_proj.{leaf}", up))


def _give(module: Any, name: str, part: Tensor) -> None:
    index, projection, leaf = name.split(".")
    if not hasattr(module, index):
        module.add_module(index, nn.Module())
    if leaf == "weight":
        setattr(getattr(module, index), projection, nn.Linear(1, 1, False, torch.device("meta")))
    module.get_submodule(f"{index}.{projection}").register_parameter(
        leaf, nn.Parameter(part, False)
    )
