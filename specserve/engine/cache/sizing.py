"""Decides how much memory a model's cache gets, and how its tiers share that."""

from collections import Counter

import torch

from specserve.engine.cache import windows
from specserve.engine.cache.storage import FULL, LOG_ENTRIES, STATE, WINDOW, Sizes
from specserve.engine.kernels.ops import Ops
from specserve.engine.models import Model
from specserve.errors import SetupError
from specserve.protocol import limits

_FULL_SEQUENCES = 256  # by default, the cache is no larger than this many full contexts
_LOGIT_COPIES = 3  # the logits, and what sampling and logprobs make of them
_IDLE_BYTES = 2**30  # of a default CPU cache, that may hold prefixes which no session uses
_USUAL_TOKENS = 4096  # of a session. The tiers run out together if all are this long.
_STATES = 3  # for each such session: its own, and those at the end of its prompt and of its text


def plan(model: Model, ops: Ops, cache_bytes: int | None = None) -> Sizes:
    """With no `cache_bytes`, the cache takes a share of the free memory. All ranks must ask."""
    short = [spec.window for spec in model.attention if 2 * spec.window < model.context_length]
    sizes = _plan(model, ops, cache_bytes, max(short, default=0))
    # A cache too small for a whole window can still hold a shorter context.
    return (
        sizes if sizes.pages * ops.page_size > sizes.window else _plan(model, ops, cache_bytes, 0)
    )


def _plan(model: Model, ops: Ops, cache_bytes: int | None, window: int) -> Sizes:
    costs = _unit_bytes(model, ops, Sizes(0, window=window), is_padded=cache_bytes is None)
    if cache_bytes is None:
        budgets = [_budget(model, ops, device) for device in costs]
    elif cache_bytes > (free := sum(map(ops.free_memory, costs))):
        raise SetupError(f"--cache-gb is more than the {free / 2**30:.1f} GB that are free")
    else:
        costs = {ops.device: sum(costs.values(), Counter())}
        budgets = [cache_bytes // (1 if _is_gpu(ops) else model.ranks.count)]
    devices = [*zip(model.ranks.least(budgets, ops.device), costs.values(), strict=True)]

    size = ops.page_size
    usual = {FULL: -(-min(model.context_length, _USUAL_TOKENS) // size), STATE: _STATES}
    usual[WINDOW] = 3 * windows.most_pages(window, size) // 2
    sessions = min(budget / sum(own[t] * n for t, n in usual.items()) for budget, own in devices)
    counts = {tier: int(n * min(sessions, limits.MAX_SESSIONS)) for tier, n in usual.items()}
    window_pages = window and max(counts[WINDOW], windows.least_pool(window, size, ops.max_rows))
    states = max(counts[STATE], _STATES) if model.recurrences else 0

    most = _FULL_SEQUENCES * (model.context_length + limits.MAX_TREE_NODES) // size
    fitting = [] if cache_bytes else [most]
    for budget, own in devices:
        left = budget - own[WINDOW] * window_pages - own[STATE] * states
        fitting.append(left // own[FULL] if own[FULL] else most * (left >= 0))
    sizes = Sizes(min(fitting), window_pages, states, window)
    if cache_bytes or _is_gpu(ops):
        return sizes
    # On a CPU, untouched pages take no memory.
    taken = sum(
        costs[ops.device][t] * n for t, n in zip((FULL, WINDOW, STATE), sizes, strict=False)
    )
    return sizes._replace(idle_share=min(1 / 4, _IDLE_BYTES / max(1, taken)))


def _is_gpu(ops: Ops) -> bool:
    return ops.device.type != "cpu"


def _budget(model: Model, ops: Ops, device: torch.device) -> int:
    budget = ops.cache_budget(device, model.is_draft)
    if not _is_gpu(ops):
        return budget // model.ranks.count
    return budget - (device == ops.device) * _LOGIT_COPIES * ops.max_rows * model.vocab_size * 4


def _unit_bytes(
    model: Model, ops: Ops, sizes: Sizes, is_padded: bool
) -> dict[torch.device, Counter[str]]:
    """Of one page or state of each tier, on each device."""
    costs: dict[torch.device, Counter[str]] = {}
    padding = ops.cache_padding(model.attention) if is_padded and model.attention else 1
    for spec in model.attention:
        page = 2 * spec.kv_heads * spec.head_dim * model.dtype.itemsize * ops.page_size
        costs.setdefault(spec.device, Counter())[sizes.tier(spec)] += int(page * padding)
    for each in model.recurrences:
        log = LOG_ENTRIES * (each.channels + 2) * ops.activation_dtype(model.dtype).itemsize
        costs.setdefault(each.device, Counter())[STATE] += each.heads * (4 * each.state_size + log)
    return costs
