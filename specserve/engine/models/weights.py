"""Hands a transformers model's weights to the device, without ever holding two copies."""

import ctypes
import mmap
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from specserve.engine.kernels.ops import Ops

PROJECTIONS = (nn.Linear, Conv1D)


def take_matrix(ops: Ops, quantise: bool, *modules: Any) -> Any:
    """One matrix for the outputs of all `modules` side by side. They lose their weights."""
    weights = [m.weight.data.T if isinstance(m, Conv1D) else m.weight.data for m in modules]
    bias = None if modules[0].bias is None else torch.cat([m.bias.data for m in modules])
    matrix = ops.matrix(torch.cat(weights) if len(weights) > 1 else weights[0], bias, quantise)
    for module in modules:
        _drop_pages(module.weight.data)
        module.weight = None
    return matrix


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
