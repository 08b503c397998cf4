"""Decides how much memory a model's cache gets."""

import gc
from collections import Counter

import torch

from specserve import v1
from specserve.engine.kernels.ops import Ops
from specserve.engine.loader import LoadedModel
from specserve.engine.runner import Runner
from specserve.engine.settings import DRAFT_CACHE_SHARE
from specserve.errors import SetupError
from specserve.protocol import limits

_FULL_SEQUENCES = 256  # by default, the cache is no larger than this many full contexts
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

    def pages_that_fit() -> int:
        share = DRAFT_CACHE_SHARE if loaded.is_draft else ops.cache_share
        share /= ops.cache_padding(loaded.model.attention)
        fitting = (int(share * ops.free_memory(d)) // size for d, size in page_bytes.items())
        most = _FULL_SEQUENCES * (loaded.context_length + limits.MAX_TREE_NODES) // ops.page_size
        return min(most, *fitting)

    if ops.device.type == "cpu":  # where untouched pages take no memory
        runner = Runner(loaded, ops, pages_that_fit())
        runner.pool.most_unused = min(runner.pool.count // 4, _IDLE_BYTES // page_bytes.total())
        return runner

    trial = Runner(loaded, ops, pages=ops.max_rows // 8)
    trial.warm_up(ops.max_rows, v1.Sampling(top_p=0.9))  # the largest pass takes its memory first
    pages = pages_that_fit()
    del trial
    gc.collect()  # its buffers make room for those of the real one
    return Runner(loaded, ops, pages)
