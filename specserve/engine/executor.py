"""The device's side of a pass. It knows no sessions, so every rank can have one."""

import functools
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from specserve.engine.cache.storage import Sizes, Storage
from specserve.engine.kernels.ops import Ops
from specserve.engine.kernels.step import Shape
from specserve.engine.models import Model
from specserve.engine.step_buffer import StepBuffer
from specserve.errors import SetupError
from specserve.protocol.limits import MAX_TREE_NODES

_SHAPES_REMEMBERED = 256


class Executor:
    def __init__(self, model: Model, ops: Ops, sizes: Sizes) -> None:
        self.model, self.ops, self.sizes = model, ops, sizes
        self.context_length = min(
            model.context_length, sizes.pages * ops.page_size - MAX_TREE_NODES
        )
        if self.context_length < 2:
            raise SetupError("too little memory is left for the cache")
        self._storage = Storage(ops, model.attention, model.recurrences, sizes, model.dtype)
        self.steps = StepBuffer(ops, sizes, self.context_length, model.vocab_size)
        devices = {ops.device, *(spec.device for spec in model.attention)}
        devices |= {spec.device for spec in model.recurrences}
        self._buffers = {d: ops.allocate(self.steps.host.shape, torch.int64, d) for d in devices}
        self.logits = ops.allocate((ops.max_rows, model.vocab_size), torch.float32, ops.device)
        self._recording = functools.lru_cache(_SHAPES_REMEMBERED)(self._record)
        self._starts = functools.lru_cache(256)(self._cut)  # slicing a tensor takes microseconds

    def record(self, shape: Shape) -> None:
        self._recording(shape)

    def prepare(self, shape: Shape, step: np.ndarray) -> Callable[[], None]:
        """A function that makes the pass. The wanted rows of logits then lead `logits`."""
        replay = self._recording(shape)
        self._upload(step)
        return replay

    def run(self, shape: Shape, step: np.ndarray) -> None:
        self.prepare(shape, step)()

    def move(self, tier: str, pairs: np.ndarray) -> None:
        self._storage.move(tier, pairs)

    def tap(self, layers: list[int]) -> None:
        """From now on, passes keep the inputs of these layers. All must be recorded again."""
        self.model.taps.choose(self.ops, layers)
        self._recording.cache_clear()

    def _record(self, shape: Shape) -> Callable[[], None]:
        self._upload(self.steps.padding(shape))  # recording may run it
        steps = {device: self.steps.views(shape, own) for device, own in self._buffers.items()}
        return self.model.network.prepare(steps, self._storage, self.logits[: shape.outputs])

    def _upload(self, step: np.ndarray) -> None:
        for destination in self._starts(len(step)):
            self.ops.upload(step, destination)

    def _cut(self, size: int) -> list[Tensor]:
        return [buffer[:size] for buffer in self._buffers.values()]
