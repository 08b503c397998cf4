"""The acceptance rules. Each keeps some draft tokens, and adds one token of the target's.

p is the target's distribution at a position, q the draft's, and x the draft token.
`acceptance[node]` is min(1, p(x) / q(x)). `corrections[node + 1]` is the target's token for the
position after `node`: see VerifyResponse in target.proto.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from specserve.protocol import noise
from specserve.protocol.proposals import ROOT, Proposal

Uniform = Callable[[int], float]  # the r of a node, in [0, 1)


class Outcome(NamedTuple):
    kept: list[int]  # a path of nodes from the root
    token: int


def coupled(
    tree: Proposal, acceptance: Sequence[float], corrections: Sequence[int], r: Uniform
) -> Outcome:
    """After Daliri et al. (arXiv 2408.07978): keep x where it is the target's own pick.

    Only the target's picks are ever emitted, so the draft cannot change the text.
    """
    kept, last = [], ROOT
    for node, (token, parent) in enumerate(zip(tree.tokens, tree.parents, strict=True)):
        if parent == last and token == corrections[last + 1]:
            kept.append(last := node)
    return Outcome(kept, corrections[last + 1])


def google(
    tree: Proposal, acceptance: Sequence[float], corrections: Sequence[int], r: Uniform
) -> Outcome:
    """Leviathan et al. (arXiv 2211.17192): draw every r, and cut at the first r > p(x) / q(x)."""
    draws = [r(node) for node in range(len(tree.tokens))]
    rejected = [node for node, ratio in enumerate(acceptance) if draws[node] > ratio or ratio == 0]
    return _cut_chain(min(rejected, default=len(tree.tokens)), corrections)


def deepmind(
    tree: Proposal, acceptance: Sequence[float], corrections: Sequence[int], r: Uniform
) -> Outcome:
    """Chen et al. (arXiv 2302.01318): token by token, keep x while r < min(1, p(x) / q(x))."""
    count = 0
    while count < len(tree.tokens) and r(count) < acceptance[count]:
        count += 1
    return _cut_chain(count, corrections)


def _cut_chain(count: int, corrections: Sequence[int]) -> Outcome:
    """After a rejection comes a sample of max(0, p - q); after a whole chain, a sample of p."""
    return Outcome(list(range(count)), corrections[count])


def draw(seed: int, length: int, node: int) -> float:
    """The r of a node, in the round that follows `length` tokens."""
    return noise.uniform(noise.key(seed, length, noise.Stream.TEST), node)


def by_name(name: str) -> Callable[[Proposal, Sequence[float], Sequence[int], Uniform], Outcome]:
    return {"coupled": coupled, "google": google, "deepmind": deepmind}[name]
