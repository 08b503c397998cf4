"""Hands the rows of a pass to the devices."""

import functools
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from specserve.engine.compiling import compiled
from specserve.engine.kernels.ops import Ops
from specserve.engine.kernels.step import ADDRESS, ANCESTORS, POSITION, PREFIX, TOKEN, Shape, Step


class StepBuffer:
    """A buffer on each device that holds the current step, so that a pass costs one upload."""

    def __init__(self, ops: Ops, devices: Iterable[torch.device], most_slots: int) -> None:
        self._ops = ops
        pages_per_sequence = -(-most_slots // ops.page_size)
        self._host = np.zeros(ops.max_rows * (5 + 4 + 1 + pages_per_sequence), np.int64)
        self._buffers = {
            device: torch.empty(len(self._host), dtype=torch.int64, device=device)
            for device in devices
        }
        self._starts = functools.lru_cache(256)(self._cut)  # slicing a tensor takes microseconds

    def views(self, shape: Shape) -> dict[torch.device, Step]:
        sizes, steps = [shape.rows * 5, shape.blocks * 4, shape.outputs], {}
        for device, buffer in self._buffers.items():
            rows, blocks, outputs, pages = buffer.split([*sizes, len(buffer) - sum(sizes)])
            steps[device] = Step(rows.view(-1, 5), blocks.view(-1, 4), outputs, pages)
        return steps

    def write(self, shape: Shape, width: int, *arrays: np.ndarray) -> None:
        """The arrays are as for `_describe`. Their rows count as computed from here on."""
        ops = self._ops
        used = _describe(*arrays, width, ops.page_size, ops.block_rows, *shape, self._host)
        for source, destination in self._starts(used + -used % 64):
            ops.upload(source, destination)

    def _cut(self, size: int) -> list[tuple[np.ndarray, torch.Tensor]]:
        return [(self._host[:size], buffer[:size]) for buffer in self._buffers.values()]


@compiled
def _describe(
    records: Any,
    tokens: Any,
    tables: Any,
    slots: Any,
    counts: Any,
    wanted: Any,
    width: int,
    page_size: int,
    block_rows: int,
    row_count: int,
    block_count: int,
    output_count: int,
    out: Any,
) -> int:
    blocks, outputs = row_count * 5, row_count * 5 + block_count * 4
    pages = outputs + output_count
    for index in range(pages):  # padding, whose address is -1
        out[index] = -1 if index < blocks and index % 5 == ADDRESS else 0

    row, table = 0, 0
    for entry, slot in enumerate(slots):
        session, count = records[slot], counts[entry]
        start, length = session.computed, session.length
        for done in range(0, count, block_rows):
            size = min(block_rows, count - done)
            for column, value in enumerate((row + done, size, table, start + done + size)):
                out[blocks + column] = value
            blocks += 4
        for place in range(start, start + count):
            address = tables[slot, place // page_size] * page_size + place % page_size
            node, described = place - length, out[row * 5 : row * 5 + 5]
            token = tokens[slot, place] if node < 0 else session.tree[node]
            described[TOKEN] = token if token < width else 0  # a draft may lack its target's token
            described[POSITION] = place if node < 0 else length - 1 + session.depths[node]
            described[ADDRESS], described[PREFIX] = address, min(place + 1, length)
            described[ANCESTORS] = 0 if node < 0 else session.lineages[node]
            row += 1
        for output in range(row - wanted[entry], row):
            out[outputs], outputs = output, outputs + 1
        for page in range(session.pages):
            out[pages + table], table = tables[slot, page], table + 1
        session.computed += count
    return pages + table
