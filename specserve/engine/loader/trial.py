"""Tries a model on the general path against transformers' own attention, masks and positions.

A model may hide state or a mask from the attention function, which would give wrong text with no
error. Both sides use the same packed weights, so the trial works for quantised models too.
"""

import contextlib
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from specserve.engine.cache.storage import Sizes
from specserve.engine.executor import Executor
from specserve.engine.kernels.ops import Ops
from specserve.engine.models import Model
from specserve.engine.models.general import General
from specserve.engine.runner import Runner

# Settings that only matter far into a text. They are cut short, so that the trial passes them.
_REACH = re.compile(r"(\w+_)?(sliding_window|window_size|chunk_size)|index_topk|floor_scale")
_SHORT_REACH = 5
_TOKENS, _KEPT, _REJECTED, _BESIDE = 24, 10, 4, 2
_EXACT, _ROUNDED = 1e-3, 0.1  # the usual row's error, as a share of its logits' spread


@torch.no_grad()
def compare(network: General, model: Model, ops: Ops, is_rounded: bool) -> None:
    tokens = np.random.default_rng(0).integers(model.vocab_size, size=(2, _TOKENS))
    with _short_reach(network):
        expected = network.eager_logits(torch.from_numpy(tokens[0]).to(ops.device))[_KEPT:]
        trial = replace(
            model, attention=network.discover(), dtype=ops.activation_dtype(model.dtype)
        )
        actual = _logits_after_a_rollback(Runner(Executor(trial, ops, Sizes(16))), tokens)
    network.discover()
    spread = (expected - expected.mean(1, keepdim=True)).norm(dim=1)
    error = float(((actual.log_softmax(1) - expected.log_softmax(1)).norm(dim=1) / spread).median())
    if error > (_ROUNDED if is_rounded else _EXACT):  # NaN is an overflow, which a request reports
        raise ValueError(
            f"its logits are {error:.1%} off transformers' own after a rollback, so it has state, "
            "a mask or positions that its attention function is not given"
        )


def _logits_after_a_rollback(runner: Runner, tokens: np.ndarray) -> Tensor:
    """The first sequence's, in a pass that it shares with the second."""
    records, known = runner.sessions.records, runner.sessions.tokens

    def compute(lengths: list[int]) -> Tensor:
        slots = np.arange(len(lengths))[::-1].copy()
        records["length"][slots] = lengths
        for slot in slots.tolist():
            runner.cache.reserve(slot, 0)
        rows = lengths - records["computed"][slots]
        outputs = rows * (slots == 0)
        runner.prepare(runner.fit(rows, outputs)[-1], slots, rows, outputs)()
        return runner.logits[: outputs.sum()]

    known[0, :_KEPT], known[0, _KEPT:_TOKENS] = tokens[0, :_KEPT], tokens[1, _KEPT:]
    compute([_KEPT + _REJECTED])
    known[:2, :_TOKENS], records["computed"][0] = tokens, _KEPT
    return compute([_BESIDE, _TOKENS])


@contextlib.contextmanager
def _short_reach(network: General) -> Iterator[None]:
    holders: list[Any] = [*network.source.modules(), *network.configs]
    settings = [
        (vars(holder), name, value)
        for holder in holders
        for name, value in vars(holder).items()
        if type(value) is int and value > _SHORT_REACH and _REACH.fullmatch(name)
    ]
    for fields, name, _ in settings:
        fields[name] = _SHORT_REACH
    yield
    for fields, name, value in settings:
        fields[name] = value
