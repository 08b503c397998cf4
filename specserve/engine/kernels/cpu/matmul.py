"""Matrix products that read each weight from memory once, however many rows there are.

Weights are packed into panels of PANEL columns. Rows are *staged*: converted to what the panel
format multiplies, and cut into blocks of depth, so that a block of a panel stays in the first-level
cache while every row passes over it.

A mixture of experts is one tall matrix, of which each expert's part meets only its own run of rows.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from specserve.engine.kernels.cpu import compact, dense, groups
from specserve.engine.kernels.cpu.dense import STAGED_ROW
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
from specserve.engine.kernels.cpu.machine import (
    COMPACTS_FEW_ROWS,
    HAS_BF16_DOT,
    HAS_BYTE_LOOKUP,
    PANEL,
    STREAMS,
)
from specserve.engine.kernels.cpu.memory import ELEMENT_TYPES, allocate
from specserve.engine.kernels.cpu.quantised import rows_of, staged_groups
from specserve.engine.kernels.cpu.tile import BLOCK_STEPS
from specserve.engine.weights import packing
from specserve.engine.weights.packing import Packed
from specserve.engine.weights.quantised import GROUP, SCHEMES, Quantised

# The panel formats beyond the three element types. From GROUPS on, they are those of SCHEMES.
BFLOAT16_PAIRS, COMPACT, GROUPS = 3, 4, 5
_FEW_ROWS, _FEW_QUANTISED_ROWS = 3, 16  # with more, reading panels side by side costs time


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


def pack(weight: Tensor | Quantised, bias: Tensor | None, in_mixture: bool) -> Matrix:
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
    columns = weight.reshape(-1, PANEL, steps).transpose(1, 2)
    panels = allocate(columns.shape, weight.dtype)
    if form == BFLOAT16:  # a word holds a column of each half
        panels[..., 0::2], panels[..., 1::2] = columns.chunk(2, dim=-1)
    else:
        panels.copy_(columns)
    pays = HAS_BYTE_LOOKUP if paired else form == BFLOAT16 and COMPACTS_FEW_ROWS and in_mixture
    if pays and (small := compact.compress(panels)) is not None:
        form, panels = COMPACT, small
    return Matrix(form, steps, panels, bias)


STAGE = arguments("x rows inputs form staged")


@kernel
def stage(record: int, row: int, scratch: int) -> None:
    a = record_at(record, STAGE)
    x = floats(a.x, (a.rows, a.inputs))[row]
    is_paired = HAS_BF16_DOT and a.form >= BFLOAT16_PAIRS
    depth = BLOCK_STEPS * (2 if is_paired else 1)
    for block in range((a.inputs + depth - 1) // depth):
        values = x[block * depth : (block + 1) * depth]
        address = a.staged + (block * a.rows + row) * STAGED_ROW
        wide, narrow = floats(address, len(values)), halves(address, len(values) + 1)
        if len(values) % 2:
            narrow[len(values)] = 0  # completes the last pair
        if is_paired:
            for i in range(len(values)):
                narrow[i] = to_bfloat16(values[i])
        else:
            for i in range(len(values)):
                wide[i] = values[i]


@kernel
def _groups(a: Any, panel: int, gap: int, first: int, count: int, sums: int) -> None:
    weights, (staged, stride) = a.panels + panel * a.panel_bytes, staged_groups(a, first, count)
    given = (a.form - GROUPS, stride, a.steps, a.groups, gap * a.panel_bytes, count * PANEL * 4)
    groups.multiply_panels(*given, staged, weights, sums)


MULTIPLY = arguments(
    "staged stride rows form steps groups panels panel_bytes bias out outputs out_stride add "
    "inputs starts experts threads turns"
)


@kernel
def _first_panel(a: Any, count: int, task: int) -> int:
    """Each turn, the threads share three quarters of the panels left, and the last turn the rest.

    Long runs keep the prefetching going, and short ones at the end let the threads finish together.
    """
    turn, thread = divmod(task, a.threads)
    left = count >> 2 * turn if turn < a.turns else 0
    after = count >> 2 * turn + 2 if turn + 1 < a.turns else 0
    return int(count - left + (left - after) * thread // a.threads)


@kernel
def _multiply(a: Any, panel: int, gap: int, expert: int, scratch: int) -> None:
    """One panel, or STREAMS of them that are a `gap` apart."""
    (first, count), streams = rows_of(a, expert), STREAMS if gap else 1
    flat = floats(scratch, streams * count * PANEL)
    for i in range(len(flat)):
        flat[i] = 0
    if a.form == FLOAT32:
        dense.float32(a, panel, gap, first, count, scratch)
    elif a.form == FLOAT16:
        dense.float16(a, panel, gap, first, count, scratch)
    elif a.form >= GROUPS:
        _groups(a, panel, gap, first, count, scratch)
    elif a.form == COMPACT:
        dense.compacted(a, panel, gap, first, count, scratch)
    else:
        dense.bfloat16(a, panel, gap, first, count, scratch)
    for stream in range(streams):
        _write(a, panel + stream * gap, expert, scratch + stream * count * PANEL * 4)


@inline
def _put(values: Any, address: int, width: int, add: bool) -> None:
    out = floats(address, width)
    for i in range(width):
        out[i] = out[i] + values[i] if add else values[i]


@inline
def _write(a: Any, panel: int, expert: int, sums: int) -> None:
    (first, count), own = rows_of(a, expert), expert * a.outputs
    start = max(panel * PANEL, own)  # two experts may share a panel
    width, stride = min((panel + 1) * PANEL, own + a.outputs) - start, a.out_stride * 4
    out, bias, add = a.out + first * stride + (start - own) * 4, a.bias, a.add
    for row in range(count):
        address = sums + (row * PANEL + start % PANEL) * 4
        values = floats(address, width)
        if bias:
            _put(floats(bias + start * 4, width), address, width, True)
        if width == PANEL:  # which, as a constant, becomes whole vectors
            _put(values, out + row * stride, PANEL, add)
        else:
            _put(values, out + row * stride, width, add)


@inline
def _panels_of(a: Any, expert: int) -> tuple[int, int]:
    """Its first panel, and how many are to be read."""
    first = expert * a.outputs // PANEL
    count = ((expert + 1) * a.outputs + PANEL - 1) // PANEL - first
    return first, count if rows_of(a, expert)[1] else 0


@kernel
def multiply(record: int, task: int, scratch: int) -> None:
    a, total = record_at(record, MULTIPLY), 0
    for expert in range(a.experts):
        total += _panels_of(a, expert)[1]
    start, stop = _first_panel(a, total, task), _first_panel(a, total, task + 1)
    for expert in range(a.experts):
        first, count = _panels_of(a, expert)
        low, high = first + max(0, start), first + min(count, stop)
        few = _FEW_QUANTISED_ROWS if a.form >= GROUPS else _FEW_ROWS
        is_waiting = STREAMS > 1 and rows_of(a, expert)[1] <= few  # for memory
        gap = max(0, high - low) // STREAMS if is_waiting else 0
        for panel in range(low, low + gap):
            _multiply(a, panel, gap, expert, scratch)
        for panel in range(low + gap * STREAMS, high):
            _multiply(a, panel, 0, expert, scratch)
        start, stop = start - count, stop - count
