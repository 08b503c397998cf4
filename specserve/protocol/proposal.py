"""Checks a proposal from the wire. Neither the orchestrator nor the target trusts a draft."""

import math

from specserve import v1
from specserve.errors import require
from specserve.protocol import limits
from specserve.protocol.decoding import COUPLED, check_count, check_token_ids
from specserve.protocol.tree import ROOT, Tree


def read_tree(proposal: v1.Proposal, rule: str, vocab_size: int, max_depth: int) -> Tree:
    check_count("proposal.tokens", proposal.tokens, limits.MAX_TREE_NODES)
    require(
        len(proposal.parents) == len(proposal.tokens),
        "proposal.parents must have an entry for each token",
    )
    tokens, parents = list(proposal.tokens), list(proposal.parents)
    check_token_ids("proposal.tokens", tokens, vocab_size)
    require(
        all(ROOT <= parent < node for node, parent in enumerate(parents)),
        "proposal.parents must each be -1 or an earlier node",
    )
    distinct = len(set(zip(tokens, parents, strict=True))) == len(tokens)
    require(distinct, "proposal.tokens must differ among siblings")
    tree = Tree(tokens, parents)
    depth = max(map(int.bit_count, tree.lineages), default=0)
    require(depth <= max_depth, f"proposal is {depth} tokens deep; the limit is {max_depth}")
    if rule != COUPLED:
        require(depth == len(tree), f"proposal must be a chain under the {rule} rule")
        require(
            len(proposal.distributions) == len(tree),
            f"proposal.distributions must have an entry for each token under the {rule} rule",
        )
        for token, distribution in zip(tokens, proposal.distributions, strict=True):
            _check_distribution(distribution, token, vocab_size)
    return tree


def _check_distribution(distribution: v1.Distribution, drawn: int, vocab_size: int) -> None:
    field = "proposal.distributions"
    check_count(field, distribution.tokens, limits.MAX_SUPPORT)
    q = dict(zip(distribution.tokens, distribution.probabilities, strict=False))
    require(
        len(q) == len(distribution.tokens) == len(distribution.probabilities),
        f"{field} must pair distinct tokens with probabilities",
    )
    check_token_ids(field, q, vocab_size)
    require(
        all(value >= 0 for value in q.values()) and math.isclose(sum(q.values()), 1, rel_tol=1e-3),
        f"{field} must hold probabilities that add up to 1",
    )
    require(q.get(drawn, 0) > 0, f"{field} must give the guessed token a probability above 0")
