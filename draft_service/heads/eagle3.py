"""EAGLE-3 (arXiv 2503.01840): a token and the state that it was drawn from predict the next token.

For a token of the text, that state is the target's. For a draft token, it is the head's own output.
"""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from draft_service.heads.network import Head
from draft_service.heads.parts import Parts
from specserve.engine.layers.forward import Forward
from specserve.engine.layers.linear import project
from specserve.engine.layers.residual import Norm

_PASSES_KEPT = 8  # full ones, whose outputs a round can go on from


class Eagle3(Head):
    def __init__(self, parts: Parts) -> None:
        config, build, self._state_norm = parts.config, parts.build, None
        if config.options.get("norm_before_fc"):
            self._state_norm = parts.norm("input_norm")
        if config.options.get("fc_norm"):
            self._state_norm = _fold_norms(parts)
        super().__init__(parts)
        self._token_norm = parts.norm("layers.0.input_layernorm")
        self._hidden_norm = parts.norm("layers.0.hidden_norm")
        self._attention, self._layers = parts.attention(0), [parts.mlp(0)]
        for index in range(1, config.layer.num_hidden_layers):
            self._layers += parts.layer(index, parts.attention(index))

        rows = build.ops.max_rows
        self.outputs = build.ops.allocate(
            (_PASSES_KEPT * rows, self.width), build.dtype, build.device
        )
        self.outputs[0] = torch.nan  # stands for one that is not known
        self._sources = build.ops.allocate((rows,), torch.int64, build.device)

    def follow(self, sources: np.ndarray) -> None:
        """In the next pass, each row goes on from this row of `outputs`."""
        self._build.ops.upload(sources, self._sources[: len(sources)])

    def keep(self, first: int, count: int) -> None:
        """Copy the last pass's to `outputs`."""
        name = "normed" if self.config.options.get("norm_output") else "wanted"
        self.outputs[first : first + count] = self._memory[name, self.width, 1, None][:count]

    def _read(self, f: Forward, states: Tensor, logits: Tensor) -> None:
        if norm := self._state_norm:
            normed = f.buffer("states", states.shape[1])
            f.ops.rms_norm(states.view(-1, size := len(norm.weight)), *norm, normed.view(-1, size))
            states = normed
        project(f.ops, states, self._fc, hidden := f.buffer("hidden", self.width))
        self._predict(f, hidden, logits)

    def _draft(self, f: Forward, logits: Tensor) -> None:
        hidden = f.buffer("hidden", self.width)
        f.ops.gather(self.outputs, self._sources[: len(hidden)], hidden)
        self._predict(f, hidden, logits)

    def _predict(self, f: Forward, hidden: Tensor, logits: Tensor) -> None:
        token = self._token_norm.of(f, self._embed(f, f.buffer("embedded", self.width)))
        f.ops.rms_norm(hidden, *self._hidden_norm, state := f.buffer("state", self.width))
        f.ops.include(
            partial(torch.cat, [token, state], 1, out=(both := f.buffer("both", 2 * self.width)))
        )
        residual = state if self.config.options.get("norm_before_residual") else hidden
        self._attention(f, both, residual, add=True)
        self._finish(f, self._layers, residual, logits)


def _fold_norms(parts: Parts) -> Norm:
    """Each layer's state has a norm of its own. With their weights in `fc`, one serves for all."""
    fc, width = parts.tensor("fc.weight"), len(parts.tensor("fc_norm.0.weight"))
    weights = [parts.tensor(f"fc_norm.{index}.weight") for index in range(fc.shape[1] // width)]
    parts.tensors["fc.weight"] = fc.float() * torch.cat(weights)
    return Norm(parts.build.floats(torch.ones(width)), parts.config.layer.rms_norm_eps)
