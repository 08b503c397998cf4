"""Turns a tree of a draft's tokens into a tree of a target's."""

import math
from collections import defaultdict

import numpy as np

from draft_service.translation.lexicon import Lexicon
from specserve.protocol import noise

_WORTH_SPELLING = 0.02  # the chance of a candidate
_STANDS_ALONE = 0.88  # the chance that a text's last token is not merged with what follows

Path = tuple[int, ...]  # of the target's tokens


class Translator:
    def __init__(self, draft: Lexicon, target: Lexicon) -> None:
        self.draft, self.target = draft, target
        self._first = [next(iter(target.spell(text)), 0) for text in draft.texts]

    def path(self, tree: np.ndarray, at: int, known: dict[int, Path]) -> Path:
        """The text up to a candidate, in the target's tokens. `known` has at least the root's."""
        if at not in known:
            before = self.path(tree, int(tree["parent"][at]), known)
            keep, new = self.target.extend([*before], self.draft.text([tree["token"][at]]))
            known[at] = (*before[:keep], *new)
        return known[at]

    def noise(self, key: int, tokens: list[int]) -> list[float]:
        """For each draft token, the target's Gumbel noise for the token that begins its text."""
        return [-math.log(-math.log1p(-noise.uniform(key, self._first[t]))) for t in tokens]

    def tree(self, tree: np.ndarray, known: dict[int, Path], depth: int) -> dict[Path, float]:
        """Each path's chance, with parents first.

        The text stops agreeing with the draft at exactly one candidate. The chance of that counts
        for all the tokens that spell the candidate's text.
        """
        chances, parents = tree["chance"].tolist(), tree["parent"].tolist()
        (likely,) = ((tree["chance"] > _WORTH_SPELLING) | tree["is_drawn"]).nonzero()
        stops = {at: chances[at] for at in likely[1:].tolist()}
        for at in stops:
            if parents[at] in stops:
                stops[parents[at]] -= chances[at]
        paths: dict[Path, float] = defaultdict(float)
        for at, stop in stops.items():
            path = self.path(tree, at, known)
            for size in range(1, min(len(path), depth) + 1):
                paths[path[:size]] += max(stop, 1e-9) * (_STANDS_ALONE if size == len(path) else 1)
        return paths


def likeliest_chain(paths: dict[Path, float]) -> dict[Path, float]:
    chain: dict[Path, float] = {}
    for path in sorted(paths, key=lambda path: (len(path), -paths[path])):
        if len(path) == len(chain) + 1 and (not chain or path[:-1] in chain):
            chain[path] = paths[path]
    return chain
