"""Earlier outputs, for lookup to draw on as in SuffixDecoding (arXiv 2411.04975).

They lie in one ring, in which each place is chained to the last that follows the same few tokens.
A secret key for each cache scope goes into those hashes, so one scope cannot aim at the chains of
another, and only places of its own scope are compared.
"""

from typing import Any

import numpy as np

from draft_service.trees.suffix_index import note_match
from specserve.engine.compiling import compiled, helper
from specserve.engine.kernels.splitmix import mix

TOKENS = 2**20
MOST_RECALLED, _MOST_STEPS = 6, 32
_ORDERS = (10, 4)  # tokens that a chain has in common. Fewer would mostly match by chance.
# Places count up for ever, from 1. `heads` are the latest places of the buckets with this index.
PLACE = np.dtype([("token", "i8"), ("scope", "u8"), ("links", "i8", 2), ("heads", "i8", 2)])


@helper
def _bucket(scope: Any, ending: Any, order: int) -> int:
    for index in range(order):
        scope = mix(scope + np.uint64(ending[index]))
    return int(np.int64(scope % np.uint64(TOKENS)))


@compiled
def remember(ring: Any, last: int, scope: Any, tokens: Any) -> None:
    """Add the tokens after the `last` place."""
    for index, token in enumerate(tokens):
        entry = ring[(last + 1 + index) % TOKENS]
        entry.token, entry.scope = token, scope
        for chain, order in enumerate(_ORDERS):
            if index >= order:
                heads = ring[_bucket(scope, tokens[:index][::-1], order)].heads
                entry.links[chain], heads[chain] = heads[chain], last + 1 + index


@helper
def recall(ring: Any, last: int, scope: Any, ending: Any, found: Any, count: int) -> int:
    """Add to the first `count` of `found`, as `suffix_index.continuations` does."""
    oldest, wanted = max(1, last + 1 - TOKENS), MOST_RECALLED
    for chain, order in enumerate(_ORDERS):
        if wanted < MOST_RECALLED or len(ending) < order:
            continue
        place = ring[_bucket(scope, ending, order)].heads[chain]
        for _ in range(_MOST_STEPS):
            if place < oldest or not wanted:
                break
            entry, match = ring[place % TOKENS], 0
            while entry.scope == scope and match < min(len(ending), place - oldest):
                before = ring[(place - 1 - match) % TOKENS]
                if before.scope != scope or before.token != ending[match]:
                    break
                match += 1
            if match >= order:
                count, wanted = note_match(found, count, entry.token, match), wanted - 1
            place = entry.links[chain]
    return count
