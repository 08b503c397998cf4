"""Hands a transformers model's weights to the device, without ever holding two copies."""

import ctypes
import itertools
import mmap
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from specserve.engine.kernels.ops import Ops
from specserve.engine.weights.quantised import Quantised, stack
from specserve.engine.weights.selecting import select_columns, select_rows


class LowRank(NamedTuple):
    """What LoRA adds to a module's weight, up @ down. The module holds it as `low_rank`."""

    down: Tensor
    up: Tensor


class Linear(NamedTuple):
    """A projection that is not yet packed."""

    weight: Any  # [outputs, inputs]: a Tensor or a Quantised
    bias: Tensor | None
    low_rank: LowRank | None
    source: Tensor | None  # whose memory can go once it is packed

    def rows(self, own: slice | Tensor) -> "Linear":
        weight, bias, low_rank, source = self
        if isinstance(own, slice) and own.indices(weight.shape[0]) == (0, weight.shape[0], 1):
            return self
        if isinstance(weight, Quantised):
            weight = select_rows(weight, torch.arange(weight.shape[0])[own].numpy())
        else:
            weight = weight[own]
        low_rank = low_rank and low_rank._replace(up=low_rank.up[own])
        return Linear(weight, None if bias is None else bias[own], low_rank, source)

    def columns(self, own: slice) -> "Linear":
        """The parts' products add up to the whole one's, so only the first keeps the bias."""
        weight, bias, low_rank, source = self
        if (own.start, own.stop) == (0, weight.shape[1]):
            return self
        weight = select_columns(weight, [own])
        low_rank = low_rank and low_rank._replace(down=low_rank.down[:, own])
        return Linear(weight, None if own.start else bias, low_rank, source)


class Adapted(NamedTuple):
    matrix: Any
    down: Any
    up: Any
    between: Tensor  # [rows, rank]


class SideBySide(NamedTuple):
    """Matrices that could not be stacked, each with its columns of the output."""

    parts: list[tuple[Any, slice]]


def project(ops: Ops, x: Tensor, matrix: Any, out: Tensor, add: bool = False) -> None:
    """`ops.linear` with whatever `pack` gave."""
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


def project_experts(ops: Ops, x: Tensor, matrices: SideBySide, starts: Tensor, out: Tensor) -> None:
    for matrix, columns in matrices.parts:
        ops.expert_linear(x, matrix, starts, out[:, columns])


def is_projection(module: Any) -> bool:
    """A subclass with a `forward` of its own may do anything."""
    return type(module).forward in (torch.nn.Linear.forward, Conv1D.forward)


def weight_of(module: Any) -> Tensor:
    """As [outputs, inputs]."""
    weight: Tensor = module.weight.data
    return weight.T if isinstance(module, Conv1D) else weight


def take(module: Any) -> Linear:
    """The module loses its weight."""
    quantised, bias = vars(module).pop("quantised", None), getattr(module, "bias", None)
    weight = quantised or weight_of(module)
    module.weight, bias = None, None if bias is None else bias.data
    source = quantised.source if quantised else weight
    return Linear(weight, bias, getattr(module, "low_rank", None), source)


def pack(
    ops: Ops, device: torch.device, dtype: torch.dtype, parts: Sequence[Linear], in_mixture: bool
) -> Any:
    """One matrix for the outputs of all `parts` side by side. `dtype` is the activations'."""
    runs = [[parts[0]]]
    for previous, part in itertools.pairwise(parts):
        if _stacks(previous.weight, part.weight):
            runs[-1].append(part)
        else:
            runs.append([part])
    edges = [0, *itertools.accumulate(sum(p.weight.shape[0] for p in run) for run in runs)]
    matrices = (_stacked(ops, device, run, in_mixture) for run in runs)
    packed = [(matrix, slice(*edges[i : i + 2])) for i, matrix in enumerate(matrices)]
    matrix = SideBySide(packed) if len(packed) > 1 else packed[0][0]
    if any(part.low_rank for part in parts):
        matrix = _adapt(ops, matrix, parts, torch.empty(0, dtype=dtype, device=device))
    _drop_pages(parts)
    return matrix


def pack_experts(ops: Ops, device: torch.device, experts: Sequence[Sequence[Linear]]) -> SideBySide:
    """Matrices for `ops.expert_linear`: one, unless an expert's own parts cannot be stacked."""
    if all(_stacks(own[0].weight, own[-1].weight) for own in experts):
        return SideBySide([(_stacked_experts(ops, device, experts), slice(None))])
    width, kinds = experts[0][0].weight.shape[0], zip(*experts, strict=True)
    matrices = (_stacked_experts(ops, device, [[part] for part in kind]) for kind in kinds)
    return SideBySide([(m, slice(i * width, (i + 1) * width)) for i, m in enumerate(matrices)])


def _stacked_experts(ops: Ops, device: torch.device, experts: Sequence[Sequence[Linear]]) -> Any:
    parts = [part for expert in experts for part in expert]
    if any(part.low_rank for part in parts):
        raise ValueError("its adapter changes the experts, which is not supported")
    weights = [part.weight for part in parts]
    kinds = {(w.scheme, w.span) if isinstance(w, Quantised) else None for w in weights}
    if len(kinds) > 1:
        raise ValueError("the experts of one layer are quantised in different ways")
    order = None
    if kinds != {None} and any(weight.order is not None for weight in weights):
        plain, orders = np.arange(weights[0].shape[1]), (own[0].weight.order for own in experts)
        order = np.stack([plain if each is None else each for each in orders])
        parts[0] = parts[0]._replace(weight=replace(weights[0], order=order))
    matrix = _stacked(ops, device, parts, in_mixture=True)
    _drop_pages(parts)
    return matrix


def _stacks(one: Any, other: Any) -> bool:
    if isinstance(one, Quantised) and isinstance(other, Quantised):
        return one.stacks_with(other)
    return type(one) is type(other)


def _stacked(ops: Ops, device: torch.device, parts: Sequence[Linear], in_mixture: bool) -> Any:
    weights, bias = [part.weight for part in parts], None
    if like := [part.bias for part in parts if part.bias is not None]:
        biases = [like[0].new_zeros(w.shape[0]) if b is None else b for w, b, _, _ in parts]
        bias = torch.cat(biases).to(device)
    if isinstance(weights[0], Quantised):
        return ops.matrix(stack(weights), bias, device)
    whole = torch.cat(weights) if len(parts) > 1 else weights[0]
    return ops.matrix(whole.to(device), bias, in_mixture=in_mixture)


def _adapt(ops: Ops, matrix: Any, parts: Sequence[Linear], like: Tensor) -> Adapted:
    shapes = (part.weight.shape for part in parts)
    absent = (LowRank(like.new_empty(0, k), like.new_empty(n, 0)) for n, k in shapes)
    factors = [part.low_rank or none for part, none in zip(parts, absent, strict=True)]
    down = torch.cat([each.down.to(like) for each in factors])
    up = torch.block_diag(*(each.up.to(like) for each in factors))
    between = like.new_zeros((ops.max_rows, len(down)))
    return Adapted(matrix, ops.matrix(down, None), ops.matrix(up, None), between)


def _drop_pages(parts: Sequence[Linear]) -> None:
    """A checkpoint is mapped whole, so what was read of it would count as ours until the end."""
    libc = ctypes.CDLL(None)
    for weight in (p.source for p in parts if p.source is not None and p.source.is_cpu):
        if weight.untyped_storage().resizable():  # torch's own memory, which another may share
            continue
        start = weight.data_ptr() + -weight.data_ptr() % mmap.PAGESIZE
        length = (weight.data_ptr() + weight.nbytes - start) // mmap.PAGESIZE * mmap.PAGESIZE
        if length > 0:
            libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), mmap.MADV_DONTNEED)
    if hasattr(libc, "malloc_trim"):  # glibc would also keep the copies made while packing
        libc.malloc_trim(0)
