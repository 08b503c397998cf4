"""A checked ProposeRequest: what to guess, and what guessing costs."""

import itertools
import math
import operator
from collections.abc import Iterable
from dataclasses import dataclass

from specserve import v1
from specserve.errors import require
from specserve.protocol import limits
from specserve.protocol.decoding import (
    COUPLED,
    Decoding,
    check_count,
    check_token_ids,
    read_decoding,
)
from specserve.protocol.proposal import read_tree
from specserve.protocol.tree import Tree


@dataclass(frozen=True)
class Order:
    decoding: Decoding
    depth: int
    node_prices: list[float]  # entry i: of verifying i + 1 nodes, in tokens
    millisecond_price: float
    is_planned: bool  # otherwise a chain of `depth` is wanted, whatever it is worth
    pending: Tree | None = None  # being verified: propose for the round after
    budget_ms: float = 0.0

    def best_size(self, chances: Iterable[float]) -> tuple[int, float]:
        """How many nodes to send, taking `chances` in order, and the tokens gained after paying."""
        values = [0.0, *map(operator.sub, itertools.accumulate(chances), self.node_prices)]
        best = max(values)
        return values.index(best), best


def read_order(request: v1.ProposeRequest, default_vocab_size: int, context_length: int) -> Order:
    context, prices = request.context, request.prices
    vocab_size = request.vocab_size or default_vocab_size
    check_token_ids("context.append", context.append, vocab_size)
    require(request.gamma <= limits.MAX_GAMMA, f"gamma must be at most {limits.MAX_GAMMA}")
    check_count("prices.nodes", prices.nodes, limits.MAX_TREE_NODES)
    finite = all(0 <= price < math.inf for price in (*prices.nodes, prices.millisecond))
    require(finite, "prices must be finite, and not negative")

    depth = max(0, min(request.gamma, context_length - context.keep - len(context.append)))
    is_planned = request.HasField("prices")
    decoding, pending = read_decoding(request.decoding, vocab_size), None
    if request.HasField("pending"):
        require(
            is_planned and decoding.rule == COUPLED, "pending needs prices and the coupled rule"
        )
        pending = read_tree(request.pending.proposal, COUPLED, default_vocab_size, depth)
    return Order(
        decoding=decoding,
        pending=pending,
        budget_ms=request.pending.budget_ms,
        depth=min(depth, len(prices.nodes)) if is_planned and pending is None else depth,
        node_prices=list(prices.nodes) if is_planned else [0.0] * depth,
        millisecond_price=prices.millisecond,
        is_planned=is_planned,
    )
