"""What heads have in common: hidden states go in, and logits of the target's tokens come out."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from draft_service.heads.parts import Parts
from specserve.engine.cache.storage import Storage
from specserve.engine.kernels.step import TOKEN, Step
from specserve.engine.layers.forward import Forward, Layer
from specserve.engine.layers.linear import project


class Head:
    """A pass either *reads* tokens of the text, with their hidden states, or drafts."""

    def __init__(self, parts: Parts) -> None:
        self._build = build = parts.build
        self.config, self.width = parts.config, parts.config.layer.hidden_size
        self._fc, self._norm = parts.matrix("fc"), parts.norm("norm")
        self._table = build.table(parts.module("embed_tokens", is_rounded=False))
        self._output, self._ids = parts.matrix("lm_head"), None
        if "d2t" in parts.tensors:  # it knows only the commonest tokens
            offsets = parts.tensor("d2t")
            self._ids = (torch.arange(len(offsets)) + offsets).to(build.device)
        shape = (build.ops.max_rows, parts.tensor("fc.weight").shape[1])
        self._states = build.ops.allocate(shape, build.dtype, build.device)
        self._memory: dict[Any, Tensor] = {}
        self._reads = False

    def feed(self, states: np.ndarray) -> None:
        """Make the next pass one that reads. `states` is bfloat16, as int16."""
        values = torch.from_numpy(states).view(torch.bfloat16).to(self._states.dtype)
        rows, self._reads = self._states[: len(states)].view(torch.uint8), True
        self._build.ops.upload(values.view(torch.uint8).numpy(), rows)

    def prepare(
        self, steps: Mapping[torch.device, Step], storage: Storage, logits: Tensor
    ) -> Callable[[], None]:
        ops, device = self._build.ops, self._build.device
        f = Forward(ops, self._build.ranks, steps[device], storage, self._build.dtype, self._memory)
        states = self._states[: len(f.step.rows)]
        read = ops.capture(partial(self._read, f, states, logits), device)
        draft = ops.capture(partial(self._draft, f, logits), device)

        def run() -> None:
            reads, self._reads = self._reads, False
            (read if reads else draft)()

        return run

    def _read(self, f: Forward, states: Tensor, logits: Tensor) -> None:
        raise NotImplementedError

    def _draft(self, f: Forward, logits: Tensor) -> None:
        raise NotImplementedError

    def _embed(self, f: Forward, out: Tensor) -> Tensor:
        f.ops.gather(self._table, f.step.rows[:, TOKEN], out)
        return out

    def _finish(self, f: Forward, layers: list[Layer], hidden: Tensor, logits: Tensor) -> None:
        """Only the rows whose logits are wanted go through the last layer, which is an MLP."""
        for layer in layers[:-1]:
            layer(f, hidden)
        if not len(logits):
            return
        f = f.narrowed()
        f.ops.gather(hidden, f.step.outputs, wanted := f.buffer("wanted", self.width))
        layers[-1](f, wanted)
        normed = self._norm.of(f, wanted)
        if self._ids is None:
            project(f.ops, normed, self._output, logits)
            return
        own = f.project(normed, self._output, "logits", len(self._ids), torch.float32)
        f.ops.include(partial(_scatter, own, self._ids, logits))


def _scatter(own: Tensor, ids: Tensor, logits: Tensor) -> None:
    logits.fill_(-math.inf).index_copy_(1, ids, own)
