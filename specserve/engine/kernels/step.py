"""Describes the rows of one pass to the kernels.

A sequence occupies consecutive *slots*: first its tokens, then the nodes of a tree of draft tokens.
A row sees the slots below its `prefix`, and slot `prefix + i` if bit i of its `ancestors` is set.
"""

from typing import NamedTuple

from torch import Tensor

# Columns of `Step.rows`. ADDRESS is page * page_size + offset, or -1 in a row of padding.
TOKEN, POSITION, ADDRESS, PREFIX, ANCESTORS = range(5)
# Columns of `Step.blocks`. TABLE is an index into `Step.pages`; END is past the last row's slot.
FIRST_ROW, ROW_COUNT, TABLE, END = range(4)

# A recurrent layer *walks* each sequence. A walk is its first index in `Step.pages`, its number of
# lines, and the slot of its log. A line is five numbers, of which any may be NONE:
#   the slot of a state to go on from, or BLANK;
#   the row to take in and answer;
#   the entry of the log that keeps that row's input, or that is taken in where there is no row;
#   two slots to save the new state in.
NONE, BLANK = -1, -2


class Shape(NamedTuple):
    rows: int
    blocks: int
    outputs: int


class Step(NamedTuple):
    rows: Tensor  # [rows, 5] int64
    blocks: Tensor  # [blocks, 4] int64: runs of rows that belong to one sequence
    outputs: Tensor  # [outputs] int64: the rows whose logits are wanted
    pages: Tensor  # int64: the sequences' page tables, end to end
    walks: Tensor | None = None  # [blocks, 3] int64
    windowed: "Step | None" = None  # the same rows, in the pages of sliding-window layers
