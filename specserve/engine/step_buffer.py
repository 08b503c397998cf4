"""Hands the rows of a pass to the devices."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from specserve.engine.cache.sequence import CachedSequence
from specserve.engine.kernels.ops import Ops
from specserve.engine.kernels.step import TOKEN, Shape, Step


class Span(NamedTuple):
    """One sequence's share of a pass: its next `rows` slots, and logits for the last `outputs`."""

    sequence: CachedSequence
    rows: int
    outputs: int


class StepBuffer:
    """A buffer on each device that holds the current step, so that a pass costs one upload."""

    def __init__(self, ops: Ops, devices: Iterable[torch.device], most_slots: int) -> None:
        self._ops = ops
        pages_per_sequence = -(-most_slots // ops.page_size)
        size = ops.max_rows * (5 + 4 + 1 + pages_per_sequence)
        self._buffers = {
            device: torch.empty(size, dtype=torch.int64, device=device) for device in devices
        }

    def views(self, shape: Shape) -> dict[torch.device, Step]:
        sizes, steps = [shape.rows * 5, shape.blocks * 4, shape.outputs], {}
        for device, buffer in self._buffers.items():
            rows, blocks, outputs, pages = buffer.split([*sizes, len(buffer) - sum(sizes)])
            steps[device] = Step(rows.view(-1, 5), blocks.view(-1, 4), outputs, pages)
        return steps

    def write(self, spans: Sequence[Span], tokens: Tensor | None = None) -> Shape:
        """`tokens`, already on a device, replace those of the first rows."""
        rows: list[int] = []
        blocks: list[int] = []
        outputs: list[int] = []
        pages: list[int] = []
        row = 0
        for sequence, count, wanted in spans:
            start = sequence.computed
            for slot in range(start, start + count):
                rows += sequence.describe(slot)
            for done in range(0, count, self._ops.block_rows):
                size = min(self._ops.block_rows, count - done)
                blocks += (row + done, size, len(pages), start + done + size)
            row += count
            outputs += range(row - wanted, row)
            pages += sequence.pages

        shape = self._ops.pad(Shape(row, len(blocks) // 4, len(outputs)))
        rows += (0, 0, -1, 0, 0) * (shape.rows - row)
        blocks += [0] * (shape.blocks * 4 - len(blocks))
        outputs += [0] * (shape.outputs - len(outputs))
        flat = np.array(rows + blocks + outputs + pages, dtype=np.int64)
        for buffer in self._buffers.values():
            self._ops.upload(flat, buffer[: len(flat)])
            if tokens is not None:
                buffer[TOKEN : len(tokens) * 5 : 5] = tokens
        return shape
