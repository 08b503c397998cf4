"""What the safetensors formats share: codes packed into words, and a scale for each group."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from specserve.engine.weights.quantised import FLOAT8, GROUP, Quantised, Rows, Scales, Scheme


def check_bits(bits: Any) -> int:
    if bits not in (4, 8):
        raise ValueError(f"its weights have {bits:g} bits; supported are 4 and 8")
    return int(bits)


def unpack(words: Tensor, bits: int) -> np.ndarray:
    """Each int32 of a row becomes its codes, the lowest bits first."""
    octets = np.ascontiguousarray(words.numpy()).view(np.uint8)
    if bits == 8:
        return octets
    pairs = octets.astype(np.uint16)
    codes: np.ndarray = ((pairs | pairs << 4) & 0x0F0F).view(np.uint8)
    return codes


def grouped(
    bits: int | None,
    codes: Callable[[int, int], np.ndarray],
    scales: Tensor,
    zeros: np.ndarray | None,
    groups: np.ndarray,
    source: Tensor,
) -> Quantised:
    """weight = scale * (code - zero). With no `bits`, the codes are float8.

    `scales` and `zeros` are [outputs, groups], and `groups` has the group of each input.
    """
    is_sorted, sizes = (np.diff(groups) >= 0).all(), np.bincount(groups)
    order = None if is_sorted else np.argsort(groups, kind="stable")  # act-order scatters them
    if (span := int(np.gcd.reduce(sizes))) % GROUP:
        raise ValueError(f"it has groups of {sizes[-1]} weights; they must be multiples of {GROUP}")
    spans = np.sort(groups)[::span]
    if bits is None:
        scheme = FLOAT8
    elif (zeros is None or (zeros == 2 ** (bits - 1)).all()) and torch.equal(
        scales.half().float(), scales.float()
    ):
        scheme = Scheme(bits, Scales.HALF, has_offsets=False)
    else:
        scheme = Scheme(bits, Scales.SINGLE, has_offsets=True)
        zeros = np.full(scales.shape, 2 ** (bits - 1), np.uint8) if zeros is None else zeros

    def read(start: int, stop: int) -> Rows:
        kind = np.float16 if scheme.scales is Scales.HALF else np.float32
        own = scales[start:stop].float().numpy()[:, spans, None]
        planes = [own.astype(kind, order="C").view(np.float16)]
        if zeros is not None and scheme.has_offsets:
            planes.append(zeros[start:stop, spans, None].astype(np.float16))
        given = codes(start, stop)
        return Rows(given if order is None else given.take(order, 1), np.concatenate(planes, 2))

    return Quantised(scheme, (len(scales), len(groups)), span, read, order, source)


def by_blocks(scales: Tensor, shape: Any, block: Any = None) -> tuple[Tensor, np.ndarray]:
    """`scales` and `groups`, from a scale for the whole, for each row, or for each block."""
    scales = scales.reshape(-1, 1) if scales.dim() < 2 else scales
    height, width = block or (size // n for size, n in zip(shape, scales.shape, strict=True))
    if tuple(scales.shape) != (-(-shape[0] // height), -(-shape[1] // width)):
        raise ValueError(f"scales of {[*scales.shape]} do not fit a weight of {[*shape]}")
    scales = scales.repeat_interleave(height, 0)[: shape[0]] if height > 1 else scales
    return scales, np.arange(shape[1]) // width
