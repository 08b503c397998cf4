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


class Shape(NamedTuple):
    rows: int
    blocks: int
    outputs: int


class Step(NamedTuple):
    rows: Tensor  # [rows, 5] int64
    blocks: Tensor  # [blocks, 4] int64: runs of rows that belong to one sequence
    outputs: Tensor  # [outputs] int64: the rows whose logits are wanted
    pages: Tensor  # int64: the sequences' page tables, end to end
