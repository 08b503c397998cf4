"""Gives a transformers model quantised weights.

A module holds one as `quantised`. Its `weight` then has the shape, type and device, but no memory.
"""

import re
from typing import Any

import accelerate
import torch
from torch import Tensor, nn

from specserve.engine.layers.linear import is_projection, weight_of
from specserve.engine.loader import experts, text_model
from specserve.engine.weights.quantised import GROUP, Quantised
from specserve.engine.weights.rounding import quantise

Tensors = dict[str, Any]  # each a Tensor or a Quantised


def assemble(config: Any, tensors: Tensors, dtype: torch.dtype) -> Any:
    """A model on the host, from tensors by their names."""
    with accelerate.init_empty_weights():
        source = text_model.skeleton(config, dtype)
    experts.split(source, tensors)
    names = {module: name for name, module in source.named_modules()}
    ends = (source.get_input_embeddings(), source.get_output_embeddings())
    table, head = (f"{names[module]}.weight" for module in ends)
    if config.get_text_config().tie_word_embeddings and table in tensors:
        tensors.setdefault(head, tensors[table])
    wanted = dict(source.named_parameters(remove_duplicate=False))
    if missing := sorted(wanted.keys() - tensors.keys()):
        raise ValueError(f"it lacks {len(missing)} weights, such as {missing[0]}")

    wanted |= dict(source.named_buffers())
    spare = ["inv_freq$", *(source._keys_to_ignore_on_load_unexpected or ())]
    while tensors:
        name, tensor = tensors.popitem()
        path, _, leaf = name.rpartition(".")
        if name in wanted:
            _assign(source.get_submodule(path), leaf, tensor, dtype, name)
        elif any(re.search(pattern, name) for pattern in spare):
            continue
        elif leaf != "bias" or tensor.any():  # some tools give every layer one
            raise ValueError(f"it has a weight that its model lacks, {name}")
    return source.eval()


def quantise_all(source: Any, bits: int) -> None:
    """Every projection that is still dense, and whose inputs are whole groups."""
    for module in source.modules():
        if is_projection(module) and not hasattr(module, "quantised"):
            weight = weight_of(module)
            if weight.shape[1] % GROUP == 0:
                module.quantised = quantise(weight, bits)


def place(source: Any, layout: dict[str, Any], first: torch.device, dtype: torch.dtype) -> None:
    """Move what is dense to its devices. Quantised weights go there as they are packed."""
    quantised = {n: module for n, module in source.named_modules() if hasattr(module, "quantised")}
    shapes = {name: module.weight.shape for name, module in quantised.items()}
    for module in quantised.values():
        module.weight = None
    if first.type != "cpu":
        accelerate.dispatch_model(source, layout)
    ends = (source.get_input_embeddings(), source.get_output_embeddings())
    for name, module in quantised.items():
        parent = max((p for p in layout if f"{name}.".startswith(f"{p}.") or not p), key=len)
        blank = torch.zeros((), dtype=dtype, device=first if module in ends else layout[parent])
        module.weight = nn.Parameter(blank.expand(shapes[name]), requires_grad=False)


def _assign(module: Any, leaf: str, tensor: Any, dtype: torch.dtype, name: str) -> None:
    is_quantised, current = isinstance(tensor, Quantised), getattr(module, leaf)
    shape = (weight_of(module) if is_quantised else current).shape
    if tuple(tensor.shape) != tuple(shape):
        raise ValueError(f"{name} is {[*tensor.shape]}, and its config says {[*shape]}")
    if is_quantised:
        module.quantised = tensor
    elif not tensor.is_floating_point() or tensor.itemsize < 2:
        raise ValueError(f"{name} is {tensor.dtype}, but has no scale")
    elif isinstance(current, nn.Parameter):  # vectors keep their precision
        dense: Tensor = tensor.to(dtype) if tensor.dim() > 1 else tensor
        setattr(module, leaf, nn.Parameter(dense, requires_grad=False))
    else:
        setattr(module, leaf, tensor)
