"""Runs a transformers model on the engine's ops and paged cache."""

from collections.abc import Callable, Mapping
from typing import Any, Protocol

import torch
from torch import Tensor

from specserve.engine.kernels.ops import Attention
from specserve.engine.kernels.step import Step


class Model(Protocol):
    attention: list[Attention]

    def prepare(
        self, steps: Mapping[torch.device, Step], cache: Any, logits: Tensor
    ) -> Callable[[], None]:
        """A function that runs whatever step these views hold when it is called.

        It caches every row, and writes float32 logits for the step's outputs.
        """
