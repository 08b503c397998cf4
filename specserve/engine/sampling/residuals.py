"""The p/q rules' part of sampling: p of each draft token, and a sample of max(0, p - q)."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from specserve.engine.compiling import compiled, helper
from specserve.engine.job import Job
from specserve.engine.kernels.ops import Ops, Ranking
from specserve.engine.sampling.adjustments import to_device
from specserve.engine.sampling.ranker import Ranker
from specserve.errors import InvalidRequest
from specserve.protocol.limits import MAX_SUPPORT
from specserve.protocol.proposals import DISTRIBUTION

# The q of the draft token after a position. That token comes first, and fills the unused places,
# where repeating it changes nothing. Where no draft token follows, q is all 0.
DRAFT_Q = np.dtype([("tokens", "i8", MAX_SUPPORT), ("q", "f4", MAX_SUPPORT)])
_FAULTS = (
    "have an entry for each token under the p/q rules",
    "pair distinct tokens with probabilities",
    "have only tokens of the vocabulary",
    "hold probabilities that add up to 1",
    "give the draft token a probability above 0",
)


def read(job: Job, records: np.ndarray, sizes: np.ndarray, packed: list[bytes]) -> np.ndarray:
    """A DRAFT_Q for each position of each entry. Entries whose q is no distribution fail."""
    given = np.array([len(data) / DISTRIBUTION.itemsize for data in packed])
    whole = b"".join(d for d, is_whole in zip(packed, given == sizes, strict=True) if is_whole)
    drafts, faults = np.zeros(sizes.sum() + job.size, DRAFT_Q), np.zeros(job.size, np.int64)
    _read(records, job.slots, sizes, given, np.frombuffer(whole, DISTRIBUTION), drafts, faults)
    for entry in faults.nonzero()[0].tolist():
        job.fail(entry, InvalidRequest(f"proposal.distributions must {_FAULTS[faults[entry] - 1]}"))
    return drafts


def correct(
    ops: Ops, ranker: Ranker, logits: Tensor, ranking: Ranking, drafts: np.ndarray
) -> tuple[Tensor, Tensor]:
    """The ranking's tokens, corrected, and p of the draft tokens."""
    rows = len(drafts)
    picks, normalisers = ranking.tokens[:rows].clone(), ranking.normalisers[:rows].clone()
    floor, peak, total = normalisers.unsqueeze(-1).unbind(1)
    support, q = to_device(ops, drafts["tokens"]), to_device(ops, drafts["q"])
    temperature, logits = to_device(ops, ranker.settings[:rows, :1]), logits[:rows]
    is_sampled = temperature > 0

    # Only the logits of q's tokens change, to those that would give them max(0, p - q).
    logits.masked_fill_(logits < floor, -torch.inf)
    p = torch.where(
        is_sampled,
        ((logits.gather(1, support) - peak) / temperature).exp() / total,
        support == picks,
    )
    logits.scatter_(1, support, ((p - q).clamp(min=0) * total).log() * temperature + peak)
    ranker.settings[:rows, 1:] = (0, 1, 0)
    drawn = ranker.rank(rows, 1).ranking
    # Nothing is left only where p = q, so that a rejection can come only from rounding.
    is_redrawn = is_sampled & (q[:, :1] > 0) & (drawn.scores[:rows] > -torch.inf)
    return torch.where(is_redrawn, drawn.tokens[:rows], picks), p[:, 0]


def acceptance(drafts: np.ndarray, p: np.ndarray) -> np.ndarray:
    q = drafts["q"][:, 0]
    ratios: np.ndarray = np.divide(np.minimum(p, q), q, out=np.zeros_like(q), where=q > 0)
    return ratios


@helper
def _copy(given: Any, token: int, vocab_size: int, out: Any) -> int:
    """Returns the number of a fault, or 0."""
    used, total = 1, 0.0
    out.tokens[0] = token
    for place in range(MAX_SUPPORT):
        other, q = given.tokens[place], given.q[place]
        if q == 0:
            continue
        if other >= vocab_size:
            return 3
        if not q > 0:
            return 4
        repeats = other == token and out.q[0] > 0
        for earlier in range(1, used):
            repeats |= out.tokens[earlier] == other
        if repeats:
            return 2
        if other == token:
            out.q[0] = q
        elif used < MAX_SUPPORT:
            out.tokens[used], out.q[used], used = other, q, used + 1
        total += q
    for place in range(used, MAX_SUPPORT):
        out.tokens[place], out.q[place] = token, out.q[0]
    return 4 if not abs(total - 1) <= 1e-3 else 0 if out.q[0] else 5


@compiled
def _read(
    records: Any, slots: Any, sizes: Any, counts: Any, given: Any, drafts: Any, faults: Any
) -> None:
    row = start = 0
    for entry, slot in enumerate(slots):
        size, is_whole = sizes[entry], counts[entry] == sizes[entry]
        if slot >= 0 and not records[slot].is_coupled:
            session, faults[entry] = records[slot], not is_whole
            for node in range(size):
                if not faults[entry]:
                    q, out = given[start + node], drafts[row + node]
                    faults[entry] = _copy(q, session.tree[node], session.vocab_size, out)
        row, start = row + size + 1, start + size * is_whole
