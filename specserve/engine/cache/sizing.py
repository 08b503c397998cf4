"""Decides how much memory a model's cache gets."""

from collections import Counter

import torch

from specserve.engine.kernels.ops import Ops
from specserve.engine.loader import LoadedModel
from specserve.engine.runner import Runner
from specserve.errors import SetupError
from specserve.protocol import limits

_FULL_SEQUENCES = 256  # by default, the cache is no larger than this many full contexts
_LOGIT_COPIES = 3  # the logits, and what sampling and logprobs make of them
_IDLE_BYTES = 2**30  # of a default CPU cache, that may hold prefixes which no session uses


def open_runner(loaded: LoadedModel, ops: Ops, cache_bytes: int | None = None) -> Runner:
    """With no `cache_bytes`, the cache takes a share of the free memory."""
    page_bytes: Counter[torch.device] = Counter()
    for spec in loaded.model.attention:
        slot_bytes = 2 * spec.kv_heads * spec.head_dim * loaded.dtype.itemsize
        page_bytes[spec.device] += slot_bytes * ops.page_size

    if cache_bytes is not None:
        if cache_bytes > (free := sum(map(ops.free_memory, page_bytes))):
            raise SetupError(f"--cache-gb is more than the {free / 2**30:.1f} GB that are free")
        return Runner(loaded, ops, cache_bytes // page_bytes.total())

    padding = ops.cache_padding(loaded.model.attention)
    budgets = Counter({device: ops.cache_budget(device, loaded.is_draft) for device in page_bytes})
    if ops.device.type != "cpu":
        budgets[ops.device] -= _LOGIT_COPIES * ops.max_rows * loaded.vocab_size * 4
    fitting = (int(budgets[device] / padding) // size for device, size in page_bytes.items())
    most = _FULL_SEQUENCES * (loaded.context_length + limits.MAX_TREE_NODES) // ops.page_size
    runner = Runner(loaded, ops, min(most, *fitting))
    if ops.device.type == "cpu":  # where untouched pages take no memory
        runner.pool.most_unused = min(runner.pool.count // 4, _IDLE_BYTES // page_bytes.total())
    return runner
