"""Packs a quantised matrix into panels of columns, in the order in which kernels read it.

A panel is its spans, one after another. Each plane has a value for every column of the panel:

    span  = coarse planes of 16 bits, then its groups
    group = fine planes of 8 bits, then `bits` planes of 32 bits

A group's 32 codes are 8 *steps* of 4 bytes. With 8 bits, each step is a plane. With fewer, 4 planes
hold the low nibbles, of two steps each, and the other planes share out the high bits likewise.
"""

import functools
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from specserve.engine.compiling import compile_cached
from specserve.engine.resources import available_cores
from specserve.engine.weights.quantised import GROUP, Quantised, Scheme

STEPS = GROUP // 4
LOW_PLANES = 4
_CHUNK_WEIGHTS = 2**19  # what is made of them stays in the processor's cache


@dataclass(frozen=True)
class Packed:
    scheme: Scheme
    shape: tuple[int, int]
    span: int
    panels: Tensor  # [panels, spans, bytes]
    order: Tensor | None

    @property
    def order_stride(self) -> int:
        """From one expert's order to the next one's."""
        return 0 if self.order is None or self.order.dim() == 1 else self.shape[1]


def group_bytes(scheme: Scheme, columns: int) -> int:
    return (scheme.fine_planes + 4 * scheme.bits) * columns


def packed_shape(weight: Quantised, columns: int) -> tuple[int, int, int]:
    scheme, (outputs, inputs) = weight.scheme, weight.shape
    size = 2 * scheme.coarse_planes * columns + weight.span // GROUP * group_bytes(scheme, columns)
    return -(-outputs // columns), inputs // weight.span, size


def pack(weight: Quantised, columns: int, zeros: Tensor) -> Packed:
    """`zeros` has `packed_shape`, on the host, and becomes the panels."""
    (outputs, inputs), out, interleave = weight.shape, zeros.numpy(), _compiled_interleave()
    chunk = max(1, _CHUNK_WEIGHTS // inputs // columns) * columns

    def fill(start: int) -> None:
        codes, coarse, fine = weight.read(start, min(start + chunk, outputs))
        steps = (
            np.require(codes, np.uint8, ["C", "W"]).view(np.uint32).reshape(len(codes), -1, STEPS)
        )
        fine = np.require(steps[..., :0] if fine is None else fine, np.int8, ["C", "W"])
        coarse = np.require(coarse, None, ["C", "W"]).view(np.uint16)
        interleave(steps, coarse, fine, weight.scheme.bits, columns, out[start // columns :])

    with ThreadPoolExecutor(available_cores()) as threads:
        list(threads.map(fill, range(0, outputs, chunk)))
    order = None if weight.order is None else torch.from_numpy(weight.order)
    return Packed(weight.scheme, weight.shape, weight.span, zeros, order)


def _interleave(steps: Any, coarse: Any, fine: Any, bits: int, columns: int, out: Any) -> None:
    groups, extra = steps.shape[1] // coarse.shape[1], bits - 4
    mask = ((1 << extra) - 1) * 0x01010101
    for row in range(len(steps)):
        panel, column = out[row // columns].reshape(-1), row % columns
        halves, words, at = panel.view(np.uint16), panel.view(np.uint32), 0
        for span in range(coarse.shape[1]):
            for plane in range(coarse.shape[2]):
                halves[at // 2 + column], at = coarse[row, span, plane], at + 2 * columns
            for group in range(span * groups, (span + 1) * groups):
                for plane in range(fine.shape[2]):
                    panel[at + column], at = fine[row, group, plane], at + columns
                first, at = at // 4 + column, at + 4 * bits * columns
                if bits == 8:
                    for step in range(STEPS):
                        words[first + step * columns] = steps[row, group, step]
                    continue
                for plane in range(LOW_PLANES):
                    even, odd = steps[row, group, 2 * plane], steps[row, group, 2 * plane + 1]
                    words[first + plane * columns] = even & 0x0F0F0F0F | (odd & 0x0F0F0F0F) << 4
                for step in range(STEPS if extra else 0):
                    high = (steps[row, group, step] >> 4 & mask) << (step * extra & 7)
                    words[first + (LOW_PLANES + (step * extra >> 3)) * columns] |= high


@functools.cache
def _compiled_interleave() -> Any:
    signature = "void(u4[:, :, ::1], u2[:, :, ::1], i1[:, :, ::1], i8, i8, u1[:, :, ::1])"
    return compile_cached(_interleave, signature, "weight packer")
