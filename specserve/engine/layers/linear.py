"""Hands a transformers model's weights to the device, without ever holding two copies."""

import ctypes
import itertools
import mmap
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from specserve.engine.kernels.ops import Ops
from specserve.engine.weights.quantised import Scales, stack

PROJECTIONS = (nn.Linear, Conv1D)


class LowRank(NamedTuple):
    """What LoRA adds to a module's weight, up @ down. The module holds it as `low_rank`."""

    down: Tensor
    up: Tensor


class Adapted(NamedTuple):
    matrix: Any
    down: Any
    up: Any
    between: Tensor  # [rows, rank]


class SideBySide(NamedTuple):
    """Matrices that could not be stacked, each with its columns of the output."""

    parts: list[tuple[Any, slice]]


def project(ops: Ops, x: Tensor, matrix: Any, out: Tensor, add: bool = False) -> None:
    """`ops.linear` with whatever `take_matrix` gave."""
    if isinstance(matrix, Adapted):
        between = matrix.between[: len(x)]
        project(ops, x, matrix.matrix, out, add)
        ops.linear(x, matrix.down, between)
        ops.linear(between, matrix.up, out, add=True)
    elif isinstance(matrix, SideBySide):
        for part, columns in matrix.parts:
            ops.linear(x, part, out[:, columns], add)
    else:
        ops.linear(x, matrix, out, add)


def weight_of(module: Any) -> Tensor:
    """As [outputs, inputs]."""
    weight: Tensor = module.weight.data
    return weight.T if isinstance(module, Conv1D) else weight


def take_matrix(ops: Ops, *modules: Any) -> Any:
    """One matrix for the outputs of all `modules` side by side. They lose their weights."""
    runs = [[modules[0]]]
    for previous, module in itertools.pairwise(modules):
        if _stack(previous, module):
            runs[-1].append(module)
        else:
            runs.append([module])
    edges = [0, *itertools.accumulate(sum(len(weight_of(m)) for m in run) for run in runs)]
    parts = [(_stacked(ops, run), slice(*edges[i : i + 2])) for i, run in enumerate(runs)]
    matrix = SideBySide(parts) if len(parts) > 1 else parts[0][0]
    if any(hasattr(module, "low_rank") for module in modules):
        matrix = _adapt(ops, matrix, modules, [*map(weight_of, modules)])
    for module in modules:
        quantised = vars(module).pop("quantised", None)
        _drop_pages(quantised.source if quantised else module.weight.data)
        module.weight = None
    return matrix


def take_ends(ops: Ops, embedding: Any, head: Any) -> tuple[Any, Any]:
    """The table of embeddings and the output layer. Tied and quantised, they are one."""
    if (table := getattr(embedding, "quantised", None)) is None:
        return take_table(embedding).to(ops.device), take_matrix(ops, head.to(ops.device))
    if table.scheme.scales is Scales.SINGLE or table.order is not None:
        raise ValueError("its embeddings are quantised in a way that is not supported")
    is_tied = table is getattr(head, "quantised", None)
    matrix = take_matrix(ops, head.to(ops.device))
    return matrix if is_tied else ops.matrix(table, None, ops.device), matrix


def _stack(first: Any, second: Any) -> bool:
    one, other = (getattr(module, "quantised", None) for module in (first, second))
    return bool(one.stacks_with(other)) if one and other else one is other


def _stacked(ops: Ops, modules: list[Any]) -> Any:
    bias = None if modules[0].bias is None else torch.cat([m.bias.data for m in modules])
    if hasattr(modules[0], "quantised"):
        return ops.matrix(stack([m.quantised for m in modules]), bias, modules[0].weight.device)
    weights = [*map(weight_of, modules)]
    return ops.matrix(torch.cat(weights) if len(weights) > 1 else weights[0], bias)


def _adapt(ops: Ops, matrix: Any, modules: Sequence[Any], weights: list[Tensor]) -> Adapted:
    absent = (LowRank(weight[:0], weight[:, :0]) for weight in weights)
    parts = [getattr(m, "low_rank", none) for m, none in zip(modules, absent, strict=True)]
    like = weights[0].new_empty(0, dtype=ops.activation_dtype(weights[0].dtype))
    down = torch.cat([part.down.to(like) for part in parts])
    up = torch.block_diag(*(part.up.to(like) for part in parts))
    between = like.new_zeros((ops.max_rows, len(down)))
    return Adapted(matrix, ops.matrix(down, None), ops.matrix(up, None), between)


def device_of(module: Any) -> torch.device:
    """Where a module's weights are. Ask before they are taken."""
    device: torch.device = next(module.parameters()).device
    return device


def take_table(embedding: nn.Embedding) -> Tensor:
    """The embeddings, untied from the output layer and from the checkpoint's file."""
    table = embedding.weight.data
    table = table.clone() if table.is_cpu else table
    embedding.weight = nn.Parameter(table, requires_grad=False)
    return table


def _drop_pages(weight: Tensor | None) -> None:
    """A checkpoint is mapped whole, so what was read of it would count as ours until the end."""
    if weight is None:
        return
    start = weight.data_ptr() + -weight.data_ptr() % mmap.PAGESIZE
    length = (weight.data_ptr() + weight.nbytes - start) // mmap.PAGESIZE * mmap.PAGESIZE
    if weight.is_cpu and length > 0:
        libc = ctypes.CDLL(None)
        libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), mmap.MADV_DONTNEED)
        if hasattr(libc, "malloc_trim"):  # glibc would also keep the copies made while packing
            libc.malloc_trim(0)
