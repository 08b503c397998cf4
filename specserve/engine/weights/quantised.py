"""The weight interface: integers, with a scale and perhaps an offset for each span of a row.

Every format maps onto one of these schemes with nothing rounded.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import NamedTuple

import numpy as np
from torch import Tensor

GROUP = 32  # inputs that the kernels take at once. A span is a whole number of groups.


class Scales(Enum):
    HALF = auto()  # float16 for each span: the scale, then any offset
    NESTED = auto()  # the same, times int8 for each group; with no offset, a scale for each half
    SINGLE = auto()  # the low and high half of a float32 scale, then any zero point as float16
    POWER = auto()  # bfloat16, a power of 2. Each code is a float4 e2m1, and counts twice its value


class Scheme(NamedTuple):
    """weight = scale * code + offset. With no offsets, the middle code stands for 0."""

    bits: int
    scales: Scales
    has_offsets: bool
    is_float: bool = False  # each code is a float8 e4m3

    @property
    def zero(self) -> int:
        return 0 if self.has_offsets or self.is_float else 1 << self.value_bits - 1

    @property
    def value_bits(self) -> int:
        """Of the integer that a code stands for."""
        return self.bits + (self.scales is Scales.POWER)

    @property
    def coarse_planes(self) -> int:
        return 1 + self.has_offsets + (self.scales is Scales.SINGLE)

    @property
    def fine_planes(self) -> int:
        return 2 * (self.scales is Scales.NESTED)

    @property
    def parts(self) -> int:
        """Of a group, that have scales of their own."""
        return 2 if self.fine_planes and not self.has_offsets else 1


FLOAT8 = Scheme(8, Scales.SINGLE, has_offsets=False, is_float=True)
MXFP4 = Scheme(4, Scales.POWER, has_offsets=False)
FLOAT4_VALUES = tuple(sign * size for sign in (1, -1) for size in (0, 1, 2, 3, 4, 6, 8, 12))
# Those that have kernels.
SCHEMES = (
    *(Scheme(bits, Scales.HALF, has_offsets=False) for bits in (4, 5, 8)),
    *(Scheme(bits, Scales.HALF, has_offsets=True) for bits in (4, 5)),
    *(Scheme(bits, Scales.NESTED, has_offsets=bits < 6) for bits in (4, 5, 6)),
    *(Scheme(bits, Scales.SINGLE, has_offsets=True) for bits in (4, 8)),
    FLOAT8,
    MXFP4,
)


class Rows(NamedTuple):
    codes: np.ndarray  # [rows, inputs] uint8
    coarse: np.ndarray  # [rows, spans, coarse_planes], of 16 bits each
    fine: np.ndarray | None = None  # [rows, groups, 2] int8


@dataclass(frozen=True, eq=False)
class Quantised:
    """A matrix that is read a few rows at a time, so that it is never whole but in packed form."""

    scheme: Scheme
    shape: tuple[int, int]  # outputs, inputs
    span: int
    read: Callable[[int, int], Rows]  # from one row up to another
    # int64: the input that each column of the codes multiplies. Experts may each have their own.
    order: np.ndarray | None = None
    source: Tensor | None = None  # that it is read from, whose memory can go once it is packed

    def stacks_with(self, other: "Quantised") -> bool:
        is_alike = (self.scheme, self.span) == (other.scheme, other.span)
        return is_alike and np.array_equal(np.asarray(self.order), np.asarray(other.order))


def stack(parts: Sequence[Quantised]) -> Quantised:
    """One matrix with the rows of all."""
    starts = np.cumsum([0, *(part.shape[0] for part in parts)]).tolist()

    def read(start: int, stop: int) -> Rows:
        pieces = [
            part.read(max(start, first) - first, min(stop, end) - first)
            for part, first, end in zip(parts, starts, starts[1:], strict=False)
            if first < stop and start < end
        ]
        if len(pieces) == 1:
            return pieces[0]
        codes, coarse, fine = zip(*pieces, strict=True)
        joined = None if fine[0] is None else np.concatenate(fine)
        return Rows(np.concatenate(codes), np.concatenate(coarse), joined)

    return replace(parts[0], shape=(starts[-1], parts[0].shape[1]), read=read)
