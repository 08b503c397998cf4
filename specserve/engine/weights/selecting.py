"""Some rows or columns of a weight, which is a Tensor or a Quantised. Nothing is rounded."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from specserve.engine.weights.quantised import GROUP, Quantised, Rows, stack

_FAR = 256  # rows; what lies between nearer ones is read and dropped


def select_rows(weight: Any, rows: np.ndarray) -> Any:
    if not isinstance(weight, Quantised):
        return weight[rows]
    jumps = np.flatnonzero(np.abs(np.diff(rows)) > _FAR) + 1
    return stack([_nearby_rows(weight, run) for run in np.split(rows, jumps)])


def _nearby_rows(weight: Quantised, rows: np.ndarray) -> Quantised:
    def read(start: int, stop: int) -> Rows:
        first, end = int(rows[start:stop].min()), int(rows[start:stop].max()) + 1
        codes, coarse, fine = weight.read(first, end)
        own = rows[start:stop] - first
        return Rows(codes[own], coarse[own], None if fine is None else fine[own])

    return replace(weight, shape=(len(rows), weight.shape[1]), read=read)


def split_rows(weight: Any, at: int) -> list[Any]:
    if not isinstance(weight, Quantised):
        return [weight[:at], weight[at:]]
    return [select_rows(weight, rows) for rows in np.split(np.arange(weight.shape[0]), [at])]


def select_columns(weight: Any, runs: Sequence[slice]) -> Any:
    """A span that is cut becomes several with the same scales."""
    if not isinstance(weight, Quantised):
        return weight[:, runs[0]] if len(runs) == 1 else torch.cat([weight[:, r] for r in runs], 1)
    span = math.gcd(weight.span, *(edge for run in runs for edge in (run.start, run.stop)))
    if weight.order is not None:
        raise ValueError("weights in act-order cannot be shared among ranks")
    if span % GROUP:
        width = runs[0].stop - runs[0].start
        raise ValueError(f"a share of {width} quantised inputs is no multiple of {GROUP}")
    groups = np.concatenate([np.arange(run.start, run.stop, GROUP) // GROUP for run in runs])
    spans = groups[:: span // GROUP] * GROUP // weight.span

    def read(start: int, stop: int) -> Rows:
        codes, coarse, fine = weight.read(start, stop)
        codes = codes.reshape(len(codes), -1, GROUP)[:, groups].reshape(len(codes), -1)
        return Rows(codes, coarse[:, spans], None if fine is None else fine[:, groups])

    return replace(weight, shape=(weight.shape[0], len(groups) * GROUP), span=span, read=read)
