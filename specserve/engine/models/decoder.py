"""Embeddings, a list of layers, and the output layer. transformers' Python would cost far more."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from specserve.engine.cache.storage import Storage
from specserve.engine.kernels.step import TOKEN, Step
from specserve.engine.layers.builder import Builder
from specserve.engine.layers.forward import Forward, Layer
from specserve.engine.layers.linear import project
from specserve.engine.layers.residual import Norm


class Decoder:
    def __init__(
        self,
        build: Builder,
        source: Any,
        describe: Callable[[Builder, Any], Sequence[Layer]],
        norm: Norm,
        entry: Sequence[Layer] = (),
        soft_cap: float | None = None,
        shared_layers: int = 0,
    ) -> None:
        """`describe` gives the parts of one of the source's layers. `entry` comes before them.

        Only a layer's first part may store anything, and none of the last `shared_layers` does.
        Past the last that stores, only rows whose logits are wanted go on.
        """
        self._build, self._width, first = build, source.config.hidden_size, build.device
        self._norm, self._soft_cap = norm, soft_cap
        if build.ranks.is_first:
            self._embeddings, self._head = build.ends(source.model.embed_tokens, source.lm_head)
        layers = [(first, entry)]
        for index, layer in enumerate(build.progress(source.model.layers)):
            own = build.beside(layer)
            layers.append((own.device, [partial(build.taps.copy, index), *describe(own, layer)]))
        self._stages = [
            (device, [part for _, parts in run for part in parts])
            for device, run in groupby([*layers, (first, [])], lambda pair: pair[0])
        ]
        if len(self._stages) == 1:
            build.taps.hidden_size, build.taps.layer_count = self._width, len(layers) - 1
        self._storing_layers, last = len(layers) - 1 - shared_layers, self._stages[-1][1]
        rest = sum(len(parts) for _, parts in layers[self._storing_layers :]) - 2  # tap and store
        self._tail = [last.pop() for _ in range(min(rest, len(last)))][::-1]
        self._memory: dict[torch.device, dict[Any, Tensor]] = {d: {} for d, _ in self._stages}

    def prepare(
        self, steps: Mapping[torch.device, Step], storage: Storage, logits: Tensor
    ) -> Callable[[], None]:
        """One recording for each run of layers on a device. With one device, that is the pass."""
        build, previous = self._build, None
        replays: list[Callable[[], object]] = []
        for index, (device, layers) in enumerate(self._stages):
            memory = self._memory[device]
            f = Forward(build.ops, build.ranks, steps[device], storage, build.dtype, memory)
            if previous is not None:
                replays.append(partial(f.buffer("entering", self._width).copy_, previous))
            is_last = index == len(self._stages) - 1
            forward = partial(self._forward, f, layers, index == 0, logits if is_last else None)
            replays.append(build.ops.capture(forward, device))
            previous = f.buffer("hidden", self._width)

        def run() -> None:
            for replay in replays:
                replay()

        return run

    def _forward(
        self, f: Forward, layers: list[Layer], embeds: bool, logits: Tensor | None
    ) -> None:
        ops, hidden = f.ops, f.buffer("hidden", self._width)
        if not embeds:
            hidden.copy_(f.buffer("entering", self._width))
        elif f.ranks.is_first:
            ops.gather(self._embeddings, f.step.rows[:, TOKEN], out=hidden)
        if f.ranks.count > 1:
            ops.include(partial(f.ranks.spread, hidden))
        for layer in layers:
            layer(f, hidden)
        if logits is not None:
            self._finish(f, hidden, logits)

    def _finish(self, f: Forward, hidden: Tensor, logits: Tensor) -> None:
        is_tapped = max(self._build.taps.layers, default=0) >= self._storing_layers
        needs_all = is_tapped or len(logits) == len(hidden)
        for layer in self._tail if needs_all else ():
            layer(f, hidden)
        if not len(logits):
            return
        f = f.narrowed()
        wanted = f.earlier("hidden", self._width)
        for layer in () if needs_all else self._tail:
            layer(f, wanted)
        if f.ranks.is_first:
            project(f.ops, self._norm.of(f, wanted), self._head, out=logits)
            if self._soft_cap:
                f.ops.scale(logits, self._soft_cap, soft_cap=True)
