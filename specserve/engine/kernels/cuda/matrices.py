"""Weights on a GPU: dense ones for cuBLAS, and quantised ones for our own kernels."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from specserve.engine.kernels.cuda import experts, quantised
from specserve.engine.weights import packing
from specserve.engine.weights.packing import Packed
from specserve.engine.weights.quantised import GROUP, Quantised, Scales


class Matrix(NamedTuple):
    weight: Tensor | Packed  # transposed, if dense
    bias: Tensor | None


def prepare(weight: Tensor | Quantised, bias: Tensor | None, device: Any) -> Matrix:
    if isinstance(weight, Tensor):
        return Matrix((weight if weight.is_cuda else weight.clone()).T, bias)
    zeros = torch.zeros(packing.packed_shape(weight, quantised.PANEL), dtype=torch.uint8)
    packed = packing.pack(weight, quantised.PANEL, zeros)
    order = None if packed.order is None else packed.order.to(device)
    return Matrix(replace(packed, panels=packed.panels.to(device), order=order), bias)


def multiply(
    launch: Callable[..., None],
    x: Tensor,
    matrix: Matrix,
    starts: Tensor | None,
    out: Tensor,
    add: bool = False,
) -> None:
    """What cuBLAS cannot do: quantised weights, and the experts of either kind."""
    (weight, bias), (count, inputs), outputs = matrix, x.shape, out.shape[1]
    parts = 1 if starts is None else len(starts) - 1
    rows, at_once = (
        (16, 8) if count <= 32 * parts else (64, 2)
    )  # their sums fill the same registers
    tiles = min(count, (count - 1) // rows + parts)  # each expert may leave one part empty
    fixed = {"EXPERTS": parts, "PADDED": next_power_of_2(parts), "ROWS": rows}
    if isinstance(weight, Tensor):
        launch(
            experts.multiply,
            (cdiv(outputs, 64), tiles),
            *(x, weight, bias, starts, out, out.stride(0)),
            **fixed,
            INPUTS=inputs,
            OUTPUTS=outputs,
            COLUMNS=64,
            DEPTH=256 // x.itemsize,
            num_stages=3,
        )
        return
    launch(
        quantised.multiply,
        (tiles, cdiv(outputs, quantised.PANEL) + (parts > 1 and outputs % quantised.PANEL > 0)),
        *(x, weight.panels, weight.order, bias, starts, out, count, outputs, out.stride(0)),
        *(weight.panels.stride(0), int(add)),
        **fixed,
        **_constants(weight),
        ORDER_STRIDE=weight.order_stride,
        AT_ONCE=at_once,
        IS_FLOAT=weight.scheme.is_float,
        IS_MX=weight.scheme.scales is Scales.POWER,
        num_warps=8,
        num_stages=2,
    )


def look_up(launch: Callable[..., None], table: Packed, indices: Tensor, out: Tensor) -> None:
    arguments = (table.panels, indices, out, indices.stride(0), table.panels.stride(0))
    grid = (len(out), cdiv(table.shape[1], 16 * GROUP))
    launch(quantised.look_up, grid, *arguments, **_constants(table), AT_ONCE=16)


def _constants(weight: Packed) -> dict[str, int]:
    scheme = weight.scheme
    return {
        "INPUTS": weight.shape[1],
        "GROUPS": weight.span // GROUP,
        "BITS": scheme.bits,
        "ZERO": scheme.zero,
        "COARSE": scheme.coarse_planes,
        "IS_SINGLE": scheme.scales is Scales.SINGLE,
        "IS_NESTED": int(scheme.scales is Scales.NESTED),
        "HAS_OFFSETS": scheme.has_offsets,
    }
