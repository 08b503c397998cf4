"""Runs a transformers model on the engine's ops and paged cache."""

from typing import Any, Protocol

from torch import Tensor

from specserve.engine.kernels.ops import Attention
from specserve.engine.step import Step


class Model(Protocol):
    attention: list[Attention]
    only_uses_ops: bool  # so that a pass can be captured and replayed

    def forward(self, step: Step, cache: Any, logits: Tensor) -> None:
        """Cache every row of the step, and write float32 logits for `step.outputs`."""
