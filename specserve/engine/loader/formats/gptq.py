"""GPTQ: the codes of each output are packed along its inputs, and zero points along the outputs."""

from typing import Any

import numpy as np

from specserve.engine.loader.formats.grouped import check_bits, grouped, unpack


def convert(parts: dict[str, Any], settings: dict[str, Any]) -> None:
    if "qweight" not in parts:
        return
    layout = settings.get("checkpoint_format") or settings.get("format") or "gptq"
    if layout not in ("gptq", "gptq_v2") or settings.get("is_marlin_format"):
        raise ValueError("its GPTQ weights are laid out for another kernel, such as Marlin")
    words, zeros, scales = (parts.pop(name) for name in ("qweight", "qzeros", "scales"))
    bits = check_bits(32 * zeros.shape[1] / scales.shape[1])  # it may differ by module
    if layout == "gptq":  # which stores each zero point less one
        zeros = zeros + (0x11111111 if bits == 4 else 0x01010101)
    inputs = len(words) * 32 // bits
    if "g_idx" in parts:
        groups = parts.pop("g_idx").numpy()
    else:
        groups = np.arange(inputs) // (settings["group_size"] if len(scales) > 1 else inputs)

    def codes(start: int, stop: int) -> np.ndarray:
        return unpack(words[:, start:stop].T, bits)

    parts["weight"] = grouped(bits, codes, scales.T, unpack(zeros, bits).T, groups, words)
