"""Hands a transformers model's weights to the device, without ever holding two copies."""

import ctypes
import mmap
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from specserve.engine.kernels.ops import Ops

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


def project(ops: Ops, x: Tensor, matrix: Any, out: Tensor, add: bool = False) -> None:
    """`ops.linear` with whatever `take_matrix` gave."""
    if not isinstance(matrix, Adapted):
        ops.linear(x, matrix, out, add)
        return
    between = matrix.between[: len(x)]
    ops.linear(x, matrix.matrix, out, add)
    ops.linear(x, matrix.down, between)
    ops.linear(between, matrix.up, out, add=True)


def take_matrix(ops: Ops, quantise: bool, *modules: Any) -> Any:
    """One matrix for the outputs of all `modules` side by side. They lose their weights."""
    weights = [m.weight.data.T if isinstance(m, Conv1D) else m.weight.data for m in modules]
    bias = None if modules[0].bias is None else torch.cat([m.bias.data for m in modules])
    matrix = ops.matrix(torch.cat(weights) if len(weights) > 1 else weights[0], bias, quantise)
    if any(hasattr(module, "low_rank") for module in modules):
        matrix = _adapt(ops, matrix, modules, weights)
    for module in modules:
        _drop_pages(module.weight.data)
        module.weight = None
    return matrix


def _adapt(ops: Ops, matrix: Any, modules: Sequence[Any], weights: list[Tensor]) -> Adapted:
    absent = (LowRank(weight[:0], weight[:, :0]) for weight in weights)
    parts = [getattr(m, "low_rank", none) for m, none in zip(modules, absent, strict=True)]
    like = weights[0].new_empty(0, dtype=ops.activation_dtype(weights[0].dtype))
    down = torch.cat([part.down.to(like) for part in parts])
    up = torch.block_diag(*(part.up.to(like) for part in parts))
    between = like.new_zeros((ops.max_rows, len(down)))
    return Adapted(matrix, ops.matrix(down, None, False), ops.matrix(up, None, False), between)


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


def _drop_pages(weight: Tensor) -> None:
    """A checkpoint is mapped whole, so what was read of it would count as ours until the end."""
    start = weight.data_ptr() + -weight.data_ptr() % mmap.PAGESIZE
    length = (weight.data_ptr() + weight.nbytes - start) // mmap.PAGESIZE * mmap.PAGESIZE
    if weight.is_cpu and length > 0:
        libc = ctypes.CDLL(None)
        libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), mmap.MADV_DONTNEED)
        if hasattr(libc, "malloc_trim"):  # glibc would also keep the copies made while packing
            libc.malloc_trim(0)
