"""Decides which device holds each part of a model."""

import math
from typing import Any

import accelerate
import torch

from specserve.engine.kernels.ops import Ops
from specserve.engine.loader import text_model
from specserve.engine.loader.assembly import Tensors
from specserve.engine.weights.packing import packed_shape
from specserve.engine.weights.quantised import Quantised
from specserve.errors import SetupError

_WEIGHTS_SHARE = 0.85  # of one GPU, above which a model spreads to leave room for its cache


def device_map(
    name: str,
    config: Any,
    dtype: torch.dtype,
    ops: Ops,
    tensors: Tensors | None = None,
    bits: int | None = None,
    ranks: int = 1,
) -> dict[str, Any]:
    """For transformers: all on the first device if it fits, or else layers on each in turn."""
    with torch.device("meta"):
        skeleton = text_model.skeleton(config, dtype)
    needed = dense = skeleton.num_parameters() * dtype.itemsize
    if tensors is not None:
        needed = sum(_size(tensor, dtype) for tensor in tensors.values())
    elif bits:  # the embeddings stay dense, and a group's scales take up to a bit a weight
        table = skeleton.get_input_embeddings().weight.nbytes
        needed = table + skeleton.num_parameters() * (bits + 1) // 8
    needed //= ranks
    if needed <= ops.free_memory(ops.device) * (_WEIGHTS_SHARE if len(ops.devices) > 1 else 1):
        return {"": ops.device}

    free = {device.index or 0: ops.free_memory(device) for device in ops.devices}
    total, fill = sum(free.values()), needed / sum(free.values())
    while len(free) > 1 and fill < 1:  # fill all alike, as lightly as whole layers allow
        limits = {index: int(size * fill * dense / needed) for index, size in free.items()}
        layout: dict[str, Any] = accelerate.infer_auto_device_map(
            skeleton, limits, no_split_module_classes=list(skeleton._no_split_modules), dtype=dtype
        )
        if set(layout.values()) <= free.keys():
            return layout
        fill += 0.02
    raise SetupError(
        f"{name} needs {needed / 2**30:.1f} GB of memory{' on each rank' * (ranks > 1)}; "
        f"{total / 2**30:.1f} GB are free on {', '.join(map(str, ops.devices))}"
    )


def _size(tensor: Any, dtype: torch.dtype) -> int:
    if isinstance(tensor, Quantised):
        return math.prod(packed_shape(tensor, 1))
    return int(tensor.numel() * dtype.itemsize)
