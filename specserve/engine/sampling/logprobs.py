"""The model's own log probabilities, for the rows of a pass that ask for them."""

import numpy as np
import torch
from torch import Tensor

from specserve.engine.kernels.ops import Ops
from specserve.engine.sampling.adjustments import to_device
from specserve.protocol.logprobs import LOGPROBS


class Logprobs:
    def __init__(self, ops: Ops, records: np.ndarray, rows: np.ndarray, logits: Tensor) -> None:
        """Call it before the logits are adjusted. `rows` holds each row's slot and node."""
        self._size, wanted = len(rows), records["logprobs"][rows[:, 0]]
        (self._chosen,) = (wanted >= 0).nonzero()
        self._count = min(int(wanted.max()), logits.shape[1])
        slots, nodes = rows[self._chosen].T
        # A session's rows are its last token's, and then its nodes' in order. But a later step of
        # plain decoding has only its node, which was the correction of the step before.
        has_parent = (nodes >= 0) & np.isin(slots, slots[nodes < 0])
        parents = np.arange(len(nodes)) - nodes + records["parents"][slots, nodes]
        places = (parents * logits.shape[1] + records["tree"][slots, nodes]) * has_parent
        self._rows, self._nodes = to_device(ops, np.stack([self._chosen, places]))
        self._all = logits.index_select(0, self._rows).log_softmax(dim=-1)

    def pick(self, corrections: Tensor) -> list[Tensor]:
        values, tokens = self._all.topk(self._count)
        corrected = self._all.gather(1, corrections[:, :1].index_select(0, self._rows))
        drafted = self._all.view(-1).index_select(0, self._nodes)[:, None]
        return [tokens, torch.cat([drafted, corrected, values], dim=1)]

    def read(self, arrays: list[np.ndarray]) -> np.ndarray:
        """The last of `arrays` are what `pick` gave."""
        (tokens, values), out = arrays[-2:], np.zeros(self._size, LOGPROBS)
        out["node"][self._chosen], out["correction"][self._chosen] = values[:, 0], values[:, 1]
        out["tokens"][self._chosen, : self._count] = tokens
        out["values"][self._chosen, : self._count] = values[:, 2:]
        return out
