"""MXFP4, as gpt-oss stores its experts: float4 codes, and a power of 2 for every 32."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from specserve.engine.loader.formats.grouped import unpack
from specserve.engine.weights.quantised import GROUP, MXFP4, Quantised, Rows


def convert(parts: dict[str, Any], settings: dict[str, Any]) -> None:
    for fused, names in (("gate_up_proj", ("gate", "up")), ("down_proj", ("down",))):
        if f"{fused}_blocks" in parts:
            stored = zip(parts.pop(f"{fused}_blocks"), parts.pop(f"{fused}_scales"), strict=True)
            for index, (blocks, exponents) in enumerate(stored):
                for first, name in enumerate(names):  # their rows take turns
                    own = slice(first, None, len(names))
                    parts[f"{index}.{name}_proj.weight"] = _read(
                        blocks[own], exponents[own], blocks
                    )


def scales(exponents: np.ndarray) -> np.ndarray:
    """As bfloat16, and halved, since each code counts twice its value."""
    wide = np.ldexp(np.float32(1), exponents.astype(np.int32) - 128)
    halves: np.ndarray = (wide.view(np.uint32) >> 16).astype(np.uint16)
    return halves


def _read(blocks: Tensor, exponents: Tensor, source: Tensor) -> Quantised:
    if blocks.dtype != torch.uint8 or blocks.shape != (*exponents.shape, GROUP // 2):
        raise ValueError(f"blocks of {[*blocks.shape]} do not fit scales of {[*exponents.shape]}")

    def read(start: int, stop: int) -> Rows:
        codes = unpack(blocks[start:stop].flatten(1), 4)
        return Rows(codes, scales(exponents[start:stop, :, None].view(torch.uint8).numpy()))

    return Quantised(MXFP4, (len(blocks), blocks.shape[1] * GROUP), GROUP, read, source=source)
