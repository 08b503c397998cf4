"""Keys and values on GPUs: one tensor on each, so that one launch moves a slot in every layer."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor
from triton import cdiv

from specserve.engine.kernels.cuda import rowwise
from specserve.engine.kernels.specs import Attention

if TYPE_CHECKING:
    from specserve.engine.kernels.cuda.ops import CudaOps

_COLUMNS = 128  # of a slot, that one program copies


class CudaCache:
    def __init__(
        self, ops: "CudaOps", layers: Sequence[Attention], pages: int, dtype: torch.dtype
    ) -> None:
        self._ops = ops
        self._storage: list[Tensor] = []  # on each device: [layers, keys or values, slots, width]
        self.layers: dict[int, Tensor] = {}
        for device in dict.fromkeys(spec.device for spec in layers):
            local = [spec for spec in layers if spec.device == device]
            shape = (len(local), 2, pages * ops.page_size, local[0].kv_heads * local[0].head_dim)
            self._storage.append(torch.empty(shape, dtype=dtype, device=device))
            self.layers |= zip((spec.layer for spec in local), self._storage[-1], strict=True)

    def move(self, pairs: np.ndarray) -> None:
        for storage in self._storage:
            layers, _, slots, width = storage.shape
            uploaded = storage.new_empty(pairs.shape, dtype=torch.int64)
            self._ops.upload(pairs, uploaded)
            self._ops.launch(
                rowwise.move_slots,
                (2 * layers, cdiv(width, _COLUMNS)),
                *(storage, uploaded, pairs.shape[1], slots),
                WIDTH=width,
                COLUMNS=_COLUMNS,
                PAIRS=32,
            )
