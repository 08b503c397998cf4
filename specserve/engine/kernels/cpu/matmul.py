"""Matrix products that read each weight from memory once, however many rows there are.

Weights are packed into panels of PANEL columns. Rows are *staged*: converted to what the panel
format multiplies, and cut into blocks of depth, so that a block of a panel stays in the first-level
cache while every row passes over it.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from specserve.engine.kernels.cpu import compact, groups, tile
from specserve.engine.kernels.cpu.intrinsics import (
    BFLOAT16,
    FLOAT16,
    FLOAT32,
    arguments,
    floats,
    halves,
    inline,
    kernel,
    record_at,
    to_bfloat16,
)
from specserve.engine.kernels.cpu.machine import CACHE_LINE, HAS_BF16_DOT, HAS_BYTE_LOOKUP, PANEL
from specserve.engine.kernels.cpu.memory import ELEMENT_TYPES, allocate
from specserve.engine.kernels.cpu.tile import BLOCK_STEPS
from specserve.engine.weights import packing
from specserve.engine.weights.packing import Packed
from specserve.engine.weights.quantised import GROUP, SCHEMES, Quantised

# The panel formats beyond the three element types. From GROUPS on, they are those of SCHEMES.
BFLOAT16_PAIRS, COMPACT, GROUPS = 3, 4, 5
STAGED_ROW = BLOCK_STEPS * 4 + CACHE_LINE  # bytes; the gap keeps rows in different cache sets


@dataclass(frozen=True)
class Matrix:
    form: int
    steps: int  # of a panel; if quantised, its spans
    panels: Tensor  # [panels, steps, ...], or bytes if compact
    bias: Tensor | None  # float32
    packed: Packed | None = None

    def staged_bytes(self, rows: int) -> int:
        if packed := self.packed:
            return packed.shape[1] // GROUP * groups.group_stride(packed.scheme, rows)
        return -(-self.steps // BLOCK_STEPS) * rows * STAGED_ROW


def pack(weight: Tensor | Quantised, bias: Tensor | None) -> Matrix:
    bias = None if bias is None else bias.to(torch.float32, copy=True)
    if isinstance(weight, Quantised):
        panels = allocate(packing.packed_shape(weight, PANEL), torch.uint8)
        form, packed = GROUPS + SCHEMES.index(weight.scheme), packing.pack(weight, PANEL, panels)
        return Matrix(form, panels.shape[1], panels, bias, packed)

    outputs, inputs = weight.shape
    spare, form = -outputs % PANEL, ELEMENT_TYPES[weight.dtype]
    if paired := form == BFLOAT16 and HAS_BF16_DOT:
        form = BFLOAT16_PAIRS
    if spare or (paired and inputs % 2):
        weight = torch.nn.functional.pad(weight, (0, inputs % 2 if paired else 0, 0, spare))
    if paired:  # move each pair as one element
        weight = weight.contiguous().view(torch.int32)
    steps = weight.shape[1]
    if form == BFLOAT16:
        columns = weight.reshape(-1, 2, PANEL // 2, steps).permute(0, 3, 2, 1)
    else:
        columns = weight.reshape(-1, PANEL, steps).transpose(1, 2)
    panels = allocate(columns.shape, weight.dtype).copy_(columns)
    if paired and HAS_BYTE_LOOKUP and (small := compact.compress(panels)) is not None:
        form, panels = COMPACT, small
    return Matrix(form, steps, panels, bias)


STAGE = arguments("x rows inputs form staged")


@kernel
def stage(record: int, row: int, scratch: int) -> None:
    a = record_at(record, STAGE)
    x = floats(a.x, (a.rows, a.inputs))[row]
    depth = BLOCK_STEPS * (2 if a.form >= BFLOAT16_PAIRS else 1)
    for block in range((a.inputs + depth - 1) // depth):
        values = x[block * depth : (block + 1) * depth]
        address = a.staged + (block * a.rows + row) * STAGED_ROW
        wide, narrow = floats(address, len(values)), halves(address, len(values) + 1)
        if len(values) % 2:
            narrow[len(values)] = 0  # completes the last pair
        if a.form >= BFLOAT16_PAIRS:
            for i in range(len(values)):
                narrow[i] = to_bfloat16(values[i])
        else:
            for i in range(len(values)):
                wide[i] = values[i]


def _panel_product(form: tile.Float32) -> Any:
    multiply, step_bytes = tile.tile_product(form), form.step_bytes
    header_bytes = form.header_bytes

    @kernel
    def product(a: Any, panel: int, sums: int) -> None:
        size = tile.tile_size(a.rows)
        tiles = (a.rows + size - 1) // size
        share = (step_bytes + tiles - 1) // tiles  # each tile prefetches its part of a block
        lead = 4096 + 640 * a.rows if tiles == 1 else BLOCK_STEPS * step_bytes  # measured
        blocks = (a.steps + BLOCK_STEPS - 1) // BLOCK_STEPS
        for block in range(blocks):
            steps = min(BLOCK_STEPS, a.steps - block * BLOCK_STEPS)
            weights = a.panels + (panel * a.steps + block * BLOCK_STEPS) * step_bytes
            weights += (panel * blocks + block + 1) * header_bytes
            ahead = weights + lead
            for index in range(tiles):
                row = index * size
                x = a.staged + (block * a.rows + row) * STAGED_ROW
                out = sums + row * PANEL * 4
                rows = min(size, a.rows - row)
                multiply(rows, steps, x, STAGED_ROW, weights, out, PANEL * 4, ahead, share)
                ahead += steps * share

    return product


_float32 = _panel_product(tile.Float32())
_float16 = _panel_product(tile.Float16())
_bfloat16 = _panel_product(tile.BFloat16Pairs() if HAS_BF16_DOT else tile.BFloat16())
_compact = _panel_product(compact.Compact()) if HAS_BYTE_LOOKUP else _bfloat16


@kernel
def _groups(a: Any, panel: int, sums: int) -> None:
    weights = a.panels + panel * a.panel_bytes
    groups.multiply_panel(a.form - GROUPS, a.stride, a.steps, a.groups, a.staged, weights, sums)


@inline
def _add_to(values: Any, out: Any) -> None:
    for i in range(len(values)):
        out[i] += values[i]


MULTIPLY = arguments(
    "staged stride rows form steps groups panels panel_bytes bias out outputs out_stride add "
    "threads turns"
)


@kernel
def _first_panel(a: Any, task: int) -> int:
    """Each turn, the threads share three quarters of the panels left, and the last turn the rest.

    Long runs keep the prefetching going, and short ones at the end let the threads finish together.
    """
    turn, thread = divmod(task, a.threads)
    count = (a.outputs + PANEL - 1) // PANEL
    left = count >> 2 * turn if turn < a.turns else 0
    after = count >> 2 * turn + 2 if turn + 1 < a.turns else 0
    return int(count - left + (left - after) * thread // a.threads)


@kernel
def multiply(record: int, task: int, scratch: int) -> None:
    a = record_at(record, MULTIPLY)
    flat, sums = floats(scratch, a.rows * PANEL), floats(scratch, (a.rows, PANEL))
    for panel in range(_first_panel(a, task), _first_panel(a, task + 1)):
        for i in range(len(flat)):
            flat[i] = 0
        if a.form == FLOAT32:
            _float32(a, panel, scratch)
        elif a.form == FLOAT16:
            _float16(a, panel, scratch)
        elif a.form >= GROUPS:
            _groups(a, panel, scratch)
        elif a.form == COMPACT:
            _compact(a, panel, scratch)
        else:
            _bfloat16(a, panel, scratch)

        first = panel * PANEL
        width, add = min(PANEL, a.outputs - first), a.add
        for row in range(a.rows if a.bias else 0):
            _add_to(floats(a.bias + first * 4, width), sums[row])
        for row in range(a.rows):
            out = floats(a.out + (row * a.out_stride + first) * 4, width)
            for i in range(width):
                out[i] = out[i] + sums[row, i] if add else sums[row, i]
