"""compressed-tensors, as llm-compressor writes it: signed integers, packed or not, or float8."""

from typing import Any

import numpy as np
import torch

from specserve.engine.loader.formats import fp8
from specserve.engine.loader.formats.grouped import by_blocks, check_bits, grouped, unpack

_FORMATS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized")


def convert(parts: dict[str, Any], settings: dict[str, Any]) -> None:
    if "weight_scale" not in parts:
        return
    block = _check(settings)
    scales, zeros = parts.pop("weight_scale"), parts.pop("weight_zero_point", None)
    if "weight_packed" in parts:
        words, shape = parts.pop("weight_packed"), parts.pop("weight_shape").tolist()
        bits, shift = check_bits(32 * words.shape[1] / shape[1]), 0
    elif (words := parts["weight"]).dtype == torch.int8:
        words, shape, bits, shift = words.view(torch.int32), words.shape, 8, 128
    else:
        parts["weight"] = fp8.read(words, scales, block if len(scales) < len(words) else None)
        return

    scales, groups = by_blocks(scales, shape)
    if zeros is not None and zeros.dtype == torch.int32:  # packed along the outputs
        zeros = unpack(zeros.T, bits).T[: shape[0]]
    elif zeros is not None:
        zeros = by_blocks(zeros, shape)[0].int().numpy() + 2 ** (bits - 1)
    if (given := parts.pop("weight_g_idx", None)) is not None and given.min() >= 0:
        groups = given.numpy()

    def codes(start: int, stop: int) -> np.ndarray:
        return unpack(words[start:stop], bits) ^ shift

    parts["weight"] = grouped(bits, codes, scales, zeros, groups, words)


def _check(settings: dict[str, Any]) -> Any:
    """Returns the size of float8's blocks, if it has any."""
    groups = settings.get("config_groups", {}).values()
    for layout in (group.get("format") or settings.get("format") for group in groups):
        if layout not in _FORMATS:
            raise ValueError(f"its format is {layout}; supported are {', '.join(_FORMATS)}")
    if settings.get("transform_config"):
        raise ValueError("its weights are rotated, as by SpinQuant or QuIP, which is not supported")
    blocks = ((group.get("weights") or {}).get("block_structure") for group in groups)
    return next(filter(None, blocks), None)
