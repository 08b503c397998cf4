"""Finds where the end of a text has occurred before, and what came next.

Each position is chained to the last one that follows a pair of tokens with the same hash, and
likewise for a single token. Position 0 ends a chain.
"""

from typing import Any

import numpy as np

from specserve.engine.compiling import helper

LONGEST_MATCH = 16  # a longer match predicts no better
MOST_MATCHES = 8  # occurrences of a pair that are looked at
_MOST_SINGLES, _MOST_STEPS = 2, 256
BUCKETS = 4096


@helper
def _bucket(last: int, before: int, size: int) -> int:
    mixed = (np.int64(last) * 0x9E3779B1 + np.int64(before) * 0x85EBCA6B * (size - 1)) >> 15
    return int(mixed % (BUCKETS // 2) * 2 + size - 1)


@helper
def index(tokens: Any, start: int, end: int, heads: Any, links: Any) -> None:
    """Add the positions from `start` on. At 0, forget the others."""
    for bucket in range(0 if start else BUCKETS):
        heads[bucket] = 0
    for position in range(max(1, start), end):
        for size in (1, 2):
            bucket = _bucket(tokens[position - 1], tokens[max(0, position - 2)], size)
            links[2 * position + size - 1], heads[bucket] = heads[bucket], position


@helper
def note_match(found: Any, count: int, token: int, match: int) -> int:
    place = 0
    while place < count and found[place, 0] != token:
        place += 1
    found[place, 0], found[place, 1] = token, max(match, found[place, 1] if place < count else 0)
    return max(count, place + 1)


@helper
def continuations(tokens: Any, heads: Any, links: Any, ending: Any, found: Any) -> int:
    """Fill `found` with tokens that have followed `ending` (last token first), and return how many.

    Each comes with the length of its longest match. The latest comes first.
    """
    count = 0
    for size in (2, 1):
        if count or len(ending) < size:
            continue
        position = heads[_bucket(ending[0], ending[size - 1], size)]
        wanted = MOST_MATCHES if size == 2 else _MOST_SINGLES
        for _ in range(_MOST_STEPS):
            if not position or not wanted:
                break
            match, longest = 0, min(len(ending), position)
            while match < longest and tokens[position - 1 - match] == ending[match]:
                match += 1
            if match >= size:
                count, wanted = note_match(found, count, tokens[position], match), wanted - 1
            position = links[2 * position + size - 1]
    return count
