"""Writes the rows of a pass into one array, so that it costs one upload or one message."""

from typing import Any

import numpy as np
from torch import Tensor

from specserve.engine.cache import walks
from specserve.engine.cache.storage import Sizes
from specserve.engine.compiling import compiled
from specserve.engine.kernels.ops import Ops
from specserve.engine.kernels.step import ADDRESS, ANCESTORS, POSITION, PREFIX, TOKEN, Shape, Step
from specserve.protocol.limits import MAX_TREE_NODES


class StepBuffer:
    """Rows, blocks and outputs; the same for a window; walks; then the tables and lines."""

    def __init__(self, ops: Ops, sizes: Sizes, context_length: int, vocab_size: int) -> None:
        self._tiers, self._has_walks = 1 + bool(sizes.window), bool(sizes.states)
        self._fixed = (vocab_size, ops.page_size, ops.block_rows)
        pages = -(-(context_length + MAX_TREE_NODES) // ops.page_size)
        words = self._tiers * (5 + 4 + 1 + pages) + self._has_walks * (3 + walks.MOST_WORDS)
        self.host = np.zeros(ops.max_rows * words, np.int64)

    def views(self, shape: Shape, buffer: Tensor) -> Step:
        lengths = [shape.rows * 5, shape.blocks * 4, shape.outputs] * self._tiers
        lengths.append(shape.blocks * 3 * self._has_walks)
        *parts, walked, pages = buffer.split([*lengths, len(buffer) - sum(lengths)])
        full, *windowed = (
            Step(parts[at].view(-1, 5), parts[at + 1].view(-1, 4), parts[at + 2], pages)
            for at in range(0, len(parts), 3)
        )
        return full._replace(walks=walked.view(-1, 3), windowed=next(iter(windowed), None))

    def write(
        self,
        shape: Shape,
        records: np.ndarray,
        tokens: np.ndarray,
        tables: list[np.ndarray],
        *spans: np.ndarray,
    ) -> np.ndarray:
        """`spans` are slots, rows and outputs. Their rows count as computed from here on."""
        length = shape.rows * 5 + shape.blocks * 4 + shape.outputs
        start = length * self._tiers + shape.blocks * 3 * self._has_walks
        pages, used = self.host[start:], 0
        if self._has_walks:
            used = walks.describe(
                records, *spans[:2], self.host[length * self._tiers : start], pages, 0
            )
        for tier in range(self._tiers - 1, -1, -1):
            given = (records, tokens, tables[tier], tier > 0, *spans, *self._fixed, *shape)
            used = _describe(*given, self.host[length * tier :], pages, used)
        return self.host[: start + used + -(start + used) % 64]

    def padding(self, shape: Shape) -> np.ndarray:
        """A step with no rows, which changes nothing when it is run."""
        rows = np.zeros((shape.rows, 5), np.int64)
        rows[:, ADDRESS] = -1
        tier = np.pad(rows.ravel(), (0, shape.blocks * 4 + shape.outputs))
        return np.pad(np.tile(tier, self._tiers), (0, shape.blocks * 3 * self._has_walks))


@compiled
def _describe(
    records: Any,
    tokens: Any,
    tables: Any,
    is_window: bool,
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
    pages: Any,
    used: int,
) -> int:
    blocks, outputs = row_count * 5, row_count * 5 + block_count * 4
    for index in range(outputs + output_count):  # padding, whose address is -1
        out[index] = -1 if index < blocks and index % 5 == ADDRESS else 0

    row = 0
    for entry, slot in enumerate(slots):
        session, count = records[slot], counts[entry]
        start, length = session.computed, session.length
        first, end = (session.slid, session.held) if is_window else (0, session.pages)
        for done in range(0, count, block_rows):
            size = min(block_rows, count - done)
            for column, value in enumerate((row + done, size, used - first, start + done + size)):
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
        for page in range(first, end):
            pages[used], used = tables[slot, page], used + 1
        session.computed += 0 if is_window else count
    return used
