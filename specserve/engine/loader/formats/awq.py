"""AWQ's GEMM layout: codes and zero points are packed along the outputs, the even ones first."""

from typing import Any

import numpy as np
from torch import Tensor

from specserve.engine.loader.formats.grouped import by_blocks, grouped, unpack


def convert(parts: dict[str, Any], settings: dict[str, Any]) -> None:
    if "qweight" not in parts:
        return
    layout = str(settings.get("version") or settings.get("format") or "gemm").lower()
    if (layout, bits := settings.get("bits", 4)) != ("gemm", 4):
        raise ValueError(f"its AWQ weights are {layout} of {bits} bits; supported is gemm of 4")
    words, zeros, scales = (parts.pop(name) for name in ("qweight", "qzeros", "scales"))
    scales, groups = by_blocks(scales.T, (8 * words.shape[1], len(words)))

    def codes(start: int, stop: int) -> np.ndarray:
        return _by_output(words[:, start // 8 : -(-stop // 8)])[start % 8 :][: stop - start]

    parts["weight"] = grouped(4, codes, scales, _by_output(zeros), groups, words)


def _by_output(words: Tensor) -> np.ndarray:
    nibbles = unpack(words, 4).reshape(len(words), -1, 2, 4)
    return nibbles.transpose(1, 3, 2, 0).reshape(-1, len(words))
