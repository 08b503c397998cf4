"""A proposal is a tree of draft tokens. Here are its forms: alone, and packed in a batch."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from specserve import v1
from specserve.errors import require
from specserve.protocol.decoding import COUPLED, check_count
from specserve.protocol.limits import MAX_SUPPORT, MAX_TREE_NODES

ROOT = -1  # the parent of a node that follows the session's last token
DISTRIBUTION = np.dtype([("tokens", "<u4", MAX_SUPPORT), ("q", "<f4", MAX_SUPPORT)])


class Proposal(NamedTuple):
    """As in `v1.Proposal`. Parents come before their children. The target checks all that."""

    tokens: Sequence[int] = ()
    parents: Sequence[int] = ()
    probabilities: Sequence[float] = ()
    distributions: bytes = b""  # a DISTRIBUTION for each node, under the p/q rules
    is_given: bool = False  # by the request itself, and not by a draft

    def depth(self) -> int:
        depths = [0]
        for parent in self.parents:
            depths.append(depths[parent + 1] + 1)
        return max(depths)


NO_PROPOSAL = Proposal()


def certain(tokens: Sequence[int] | np.ndarray) -> np.ndarray:
    """For each token, a q that is all on it."""
    q = np.zeros(len(tokens), DISTRIBUTION)
    q["tokens"][:, 0], q["q"][:, 0] = tokens, 1
    return q


def given_chain(tokens: Sequence[int], rule: str = COUPLED) -> Proposal:
    q = b"" if rule == COUPLED else certain(tokens).tobytes()
    return Proposal(tokens, range(ROOT, len(tokens) - 1), [1.0] * len(tokens), q, is_given=True)


def pack(proposals: Sequence[Proposal], out: v1.Proposals) -> None:
    out.sizes.extend([len(proposal.tokens) for proposal in proposals])
    out.tokens.extend([token for proposal in proposals for token in proposal.tokens])
    out.parents.extend([parent for proposal in proposals for parent in proposal.parents])
    if any(distributions := [proposal.distributions for proposal in proposals]):
        out.distributions.extend(distributions)


def unpack(packed: v1.Proposals) -> list[Proposal]:
    """It must have passed `check_shape`."""
    tokens, parents, probabilities = packed.tokens[:], packed.parents[:], packed.probabilities[:]
    sizes, proposals, end = packed.sizes[:], [], 0
    for size, q in zip(sizes, packed.distributions[:] or [b""] * len(sizes), strict=True):
        nodes = slice(end, end := end + size)
        proposals.append(Proposal(tokens[nodes], parents[nodes], probabilities[nodes], q))
    return proposals


def check_shape(packed: v1.Proposals, entries: int) -> None:
    sizes = packed.sizes[:]
    require(
        len(sizes) == entries
        and sum(sizes) == len(packed.tokens) == len(packed.parents)
        and len(packed.distributions) in (0, entries),
        "proposals must have a size for each entry, and a token and a parent for each node",
    )
    require(max(sizes, default=0) <= MAX_TREE_NODES, f"a proposal has over {MAX_TREE_NODES} nodes")


def share(prices: v1.Prices, parts: int) -> v1.Prices:
    """For each of several calls that fill one pass, if each takes as many rows as the others."""
    if parts == 1:
        return prices
    nodes = prices.nodes[parts - 1 :: parts] or prices.nodes[:1]
    return v1.Prices(nodes=[n / parts for n in nodes], millisecond=prices.millisecond / parts)


def from_message(message: v1.Proposal, rule: str) -> Proposal:
    check_count("proposal.tokens", message.tokens, MAX_TREE_NODES)
    size = len(message.tokens)
    require(len(message.parents) == size, "proposal.parents must have an entry for each token")
    given = message.distributions if rule != COUPLED else []
    check_count("proposal.distributions", given, MAX_TREE_NODES)
    distributions = np.zeros(len(given), DISTRIBUTION)
    for record, q in zip(distributions, given, strict=True):
        check_count("proposal.distributions", q.tokens, MAX_SUPPORT)
        require(
            len(q.tokens) == len(q.probabilities),
            "proposal.distributions must pair distinct tokens with probabilities",
        )
        record["tokens"][: len(q.tokens)] = q.tokens[:]
        record["q"][: len(q.tokens)] = q.probabilities[:]
    probabilities = (message.probabilities[:size] + [0.0] * size)[:size]
    return Proposal(message.tokens[:], message.parents[:], probabilities, distributions.tobytes())


def to_message(proposal: Proposal) -> v1.Proposal:
    tokens, parents, probabilities, distributions, _ = proposal
    message = v1.Proposal(tokens=tokens, parents=parents)
    for token, record in zip(tokens, np.frombuffer(distributions, DISTRIBUTION), strict=False):
        used = record["q"] != 0
        q = dict(zip(record["tokens"][used].tolist(), record["q"][used].tolist(), strict=True))
        message.distributions.add(tokens=q, probabilities=q.values())
        message.probabilities.append(q.get(token, 0))
    if not distributions:
        message.probabilities.extend(probabilities)
    return message
