"""A matrix product as two calls on a tape: one stages the rows, and one multiplies them."""

import math
from typing import Any

import torch
from torch import Tensor

from specserve.engine.kernels.cpu import groups, matmul, quantised
from specserve.engine.kernels.cpu.matmul import Matrix
from specserve.engine.kernels.cpu.memory import allocate
from specserve.engine.kernels.cpu.tape import Call
from specserve.engine.weights.packing import Packed
from specserve.engine.weights.quantised import GROUP

_TASK_BYTES = 2**18  # of weights, in the shortest task worth having


class Products:
    def __init__(self, threads: int, max_rows: int) -> None:
        self._threads, self._max_rows = threads, max_rows
        self._staged = torch.empty(0)

    def calls(
        self, x: Tensor, matrix: Matrix, starts: Tensor | None, out: Tensor, add: bool
    ) -> tuple[Call, Call]:
        (rows, inputs), packed, threads = x.shape, matrix.packed, self._threads
        experts = 1 if starts is None else len(starts) - 1
        runs, height = (1, rows) if starts is None else (rows, 1)  # that are staged apart, at most
        if len(self._staged) < (size := runs * matrix.staged_bytes(height)):
            # Earlier tapes keep the old one, so this should be the last.
            self._staged = allocate((size * self._max_rows // min(rows, 16),), torch.uint8)
        given = {"x": x, "rows": rows, "inputs": inputs, "form": matrix.form, "starts": starts}
        given |= {"experts": experts, "staged": self._staged, "stride": 0, "groups": 0}
        stage = Call(matmul.stage, rows, given)
        if packed:
            given["stride"] = groups.group_stride(packed.scheme, height)
            given["groups"], given["shares"] = packed.span // GROUP, min(rows, threads)
            stage = Call(quantised.stage, min(rows, threads), given | describe(packed))

        weight_bytes = matrix.panels.nbytes * min(1, rows / experts)
        turns = 1 + int(math.log(max(1, weight_bytes / threads / _TASK_BYTES), 4))
        given |= {"threads": threads, "turns": turns, "steps": matrix.steps, "bias": matrix.bias}
        given |= {"panels": matrix.panels, "panel_bytes": matrix.panels.stride(0), "add": add}
        given |= {"out": out, "outputs": out.shape[1], "out_stride": out.stride(0)}
        return stage, Call(matmul.multiply, turns * threads, given)


def describe(packed: Packed) -> dict[str, Any]:
    names = ("bits", "zero", "has_offsets", "is_float", "parts", "fine_planes")
    sizes = {"span_bytes": packed.panels.shape[2], "entry_bytes": groups.entry_bytes(packed.scheme)}
    sizes["order_stride"] = packed.order_stride
    sizes["remainders"] = groups.takes_remainders(packed.scheme)
    sizes["pairs"] = groups.bounds_pairs(packed.scheme)
    return vars(packed) | sizes | {name: getattr(packed.scheme, name) for name in names}
