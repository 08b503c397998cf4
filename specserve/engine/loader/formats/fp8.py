"""FP8: float8 e4m3 weights, with a scale for the whole, for each row, or for each block."""

from typing import Any

import torch
from torch import Tensor

from specserve.engine.loader.formats.grouped import by_blocks, grouped
from specserve.engine.weights.quantised import Quantised


def convert(parts: dict[str, Any], settings: dict[str, Any]) -> None:
    # Despite its name, the first is what the codes are multiplied by.
    for name in {"weight_scale_inv", "weight_scale"} & parts.keys():
        parts["weight"] = read(parts["weight"], parts.pop(name), settings.get("weight_block_size"))


def read(weight: Tensor, scales: Tensor, block: Any) -> Quantised:
    if weight.dtype != torch.float8_e4m3fn:
        raise ValueError(
            f"it has weights of {weight.dtype}; of the float8 types, e4m3fn is supported"
        )
    scales, groups = by_blocks(scales, weight.shape, block)
    codes = weight.view(torch.uint8).numpy()
    return grouped(None, lambda start, stop: codes[start:stop], scales, None, groups, weight)
