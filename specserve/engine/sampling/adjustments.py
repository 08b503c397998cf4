"""Biases and penalties, for all rows at once. Each row has its own history.

`rows` holds the slot of each row of the logits, and the node that it follows.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from specserve.engine.compiling import compiled
from specserve.engine.kernels.ops import Ops
from specserve.engine.sessions import Sessions


def to_device(ops: Ops, array: np.ndarray) -> Tensor:
    out = torch.empty(array.shape, dtype=getattr(torch, array.dtype.name), device=ops.device)
    ops.upload(np.ascontiguousarray(array), out)
    return out


def add_biases(ops: Ops, sessions: Sessions, rows: np.ndarray, logits: Tensor) -> None:
    """`logit_bias`, and -inf for the end tokens of an output that is still too short."""
    records, (slots, nodes) = sessions.records, rows.T
    lengths = records["length"][slots] + np.where(nodes < 0, 0, records["depths"][slots, nodes])
    is_short = lengths - records["prompt_length"][slots] < records["min_tokens"][slots]
    (chosen,) = (is_short | records["has_bias"][slots]).nonzero()
    pairs = zip(slots[chosen].tolist(), is_short[chosen].tolist(), strict=True)
    if parts := [_biases(sessions, slot, logits.shape[1])[short] for slot, short in pairs]:
        starts = np.repeat(chosen * logits.stride(0), [len(tokens) for tokens, _ in parts])
        tokens, values = map(np.concatenate, zip(*parts, strict=True))
        _flat(logits).index_add_(0, to_device(ops, starts + tokens), to_device(ops, values))


def penalise(ops: Ops, sessions: Sessions, rows: np.ndarray, logits: Tensor) -> None:
    width, stride = logits.shape[1], logits.stride(0)
    places, terms = _penalties(sessions.records, sessions.tokens, rows, width, stride)
    seen, (penalty, offset), flat = to_device(ops, places), to_device(ops, terms), _flat(logits)
    values = flat.index_select(0, seen)
    flat.index_copy_(0, seen, torch.where(values > 0, values / penalty, values * penalty) - offset)


def _flat(logits: Tensor) -> Tensor:
    return logits.as_strided((len(logits) * logits.stride(0),), (1,))


def _biases(sessions: Sessions, slot: int, width: int) -> Any:
    """Tokens and values: as usual, and while the output is too short."""

    def sparse(values: dict[int, float]) -> tuple[np.ndarray, np.ndarray]:
        tokens = np.fromiter(values, np.int64)
        known = tokens < width  # a draft's output layer may be narrower than the target's
        return tokens[known], np.fromiter(values.values(), np.float32)[known]

    session = sessions.by_slot[slot]
    if session.bias is None:
        bias, ends = session.decoding.logit_bias, session.decoding.end_tokens
        session.bias = sparse(bias), sparse(bias | dict.fromkeys(ends, -np.inf))
    return session.bias


@compiled
def _penalties(records: Any, tokens: Any, rows: Any, width: int, stride: int) -> Any:
    """Each token in a row's history: its place in the logits, what scales it, and what it loses."""
    most = 0
    for row in range(len(rows)):
        session = records[rows[row, 0]]
        most += session.penalises * min(width, session.length + session.nodes)
    places, terms = np.empty(most, np.int64), np.empty((2, most), np.float32)
    counts = np.zeros(width, np.int32)  # 0: not seen; otherwise 1 more than its count in the output
    seen, distinct, used = np.empty(width, np.int64), 0, 0

    for row in range(len(rows)):
        slot, node = rows[row, 0], rows[row, 1]
        session = records[slot]
        if not session.penalises:
            continue
        if row == 0 or slot != rows[row - 1, 0]:
            for index in range(distinct):
                counts[seen[index]] = 0
            distinct = 0
            start = 0 if session.repetition_penalty != 1 else session.prompt_length
            for position in range(start, session.length):
                token = np.int64(tokens[slot, position])
                if token < width:
                    if not counts[token]:
                        seen[distinct], counts[token], distinct = token, 1, distinct + 1
                    counts[token] += position >= session.prompt_length

        total, ancestor = distinct, node
        while ancestor >= 0:
            token = np.int64(session.tree[ancestor])
            if token < width:
                if not counts[token]:
                    seen[total], counts[token], total = token, 1, total + 1
                counts[token] += 1
            ancestor = session.parents[ancestor]
        for token in seen[:total]:
            count = np.float32(counts[token] - 1)
            presence = session.presence_penalty if count else np.float32(0)
            places[used], terms[0, used] = row * stride + token, session.repetition_penalty
            terms[1, used], used = count * session.frequency_penalty + presence, used + 1
        while node >= 0:  # take the row's own draft tokens out again
            if session.tree[node] < width:
                counts[session.tree[node]] -= 1
            node = session.parents[node]
        for token in seen[distinct:total]:
            counts[token] = 0
    return places[:used], terms[:, :used]
