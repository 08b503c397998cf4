"""Runs a transformers model on the engine's ops and paged cache."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Protocol

import torch
from torch import Tensor

from specserve.engine.cache.storage import Storage
from specserve.engine.kernels.specs import Attention, Recurrence
from specserve.engine.kernels.step import Step
from specserve.engine.layers.taps import Taps
from specserve.engine.parallel.ranks import Ranks


class Network(Protocol):
    def prepare(
        self, steps: Mapping[torch.device, Step], storage: Storage, logits: Tensor
    ) -> Callable[[], None]:
        """A function that runs whatever step these views hold when it is called.

        It caches every row, and on the first rank writes float32 logits for the step's outputs.
        """


@dataclass(frozen=True)
class Model:
    """One rank's share."""

    network: Network
    ranks: Ranks
    attention: list[Attention]  # the layers that store keys and values
    recurrences: list[Recurrence]
    dtype: torch.dtype
    vocab_size: int  # of the output layer
    context_length: int
    is_draft: bool = False
    taps: Taps = field(default_factory=Taps)
