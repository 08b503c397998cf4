"""Changes to a row's logits that come before sampling. Each row has its own history."""

import numpy as np
import torch
from torch import Tensor

from specserve.engine.kernels.ops import Ops
from specserve.grammar import Grammars, GrammarState
from specserve.protocol.decoding import Decoding


def to_device(ops: Ops, array: np.ndarray) -> Tensor:
    out = torch.empty(array.shape, dtype=getattr(torch, array.dtype.name), device=ops.device)
    ops.upload(array, out)
    return out


def needs_adjusting(decoding: Decoding, length: int) -> bool:
    too_short = length - decoding.prompt_length < decoding.min_tokens
    return bool(decoding.follows_history or decoding.logit_bias or too_short)


class Adjustments:
    """The bias, penalties, minimum length and grammar of one session."""

    def __init__(self, ops: Ops, grammars: Grammars, decoding: Decoding, width: int) -> None:
        self._ops, self._decoding, self._width = ops, decoding, width
        constraint = decoding.constraint
        self._grammar = GrammarState(grammars, constraint) if constraint else None
        self._bias = self._sparse(decoding.logit_bias)
        self._ends, _ = self._sparse(dict.fromkeys(decoding.end_tokens, 0))
        self._counts: dict[int, float] = {}  # in the output; 0 for a token only in the prompt
        self._counted = 0

    def apply(self, logits: Tensor, tokens: list[int], guesses: list[int]) -> None:
        """Adjust, in place, the logits that follow `tokens + guesses`."""
        decoding = self._decoding
        if decoding.logit_bias:
            logits.index_add_(0, *self._bias)
        if decoding.penalises:
            self._penalise(logits, tokens, guesses)
        if len(tokens) + len(guesses) - decoding.prompt_length < decoding.min_tokens:
            logits.index_fill_(0, self._ends, -torch.inf)
        if self._grammar:
            allowed = self._grammar.allowed(tokens[decoding.prompt_length :], guesses)
            if allowed is not None:
                banned = np.frombuffer(allowed, dtype=np.uint8)[: self._width] == 0
                logits.masked_fill_(to_device(self._ops, banned), -torch.inf)

    def _penalise(self, logits: Tensor, tokens: list[int], guesses: list[int]) -> None:
        decoding = self._decoding
        for position in range(self._counted, len(tokens)):
            in_output = position >= decoding.prompt_length
            self._counts[tokens[position]] = self._counts.get(tokens[position], 0) + in_output
        self._counted = len(tokens)
        history = self._counts.copy()
        for token in guesses:
            history[token] = history.get(token, 0) + 1

        seen, counts = self._sparse(history)
        values, penalty = logits[seen], decoding.repetition_penalty
        values = torch.where(values > 0, values / penalty, values * penalty)
        values -= counts * decoding.frequency_penalty + (counts > 0) * decoding.presence_penalty
        logits[seen] = values

    def _sparse(self, values: dict[int, float]) -> tuple[Tensor, Tensor]:
        tokens = np.fromiter(values, dtype=np.int64, count=len(values))
        numbers = np.fromiter(values.values(), dtype=np.float32, count=len(values))
        known = tokens < self._width  # a draft's output layer may be narrower than the target's
        return to_device(self._ops, tokens[known]), to_device(self._ops, numbers[known])
