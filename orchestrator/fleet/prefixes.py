"""Remembers which prompts a replica has been sent, and so probably still caches."""

from collections import OrderedDict
from collections.abc import Sequence

_STEP = 64  # tokens between the prefixes by which prompts are recognised
_REMEMBERED = 8192


def name_prefixes(tokens: list[int], scope: bytes) -> list[int]:
    names, name = [], hash(scope)
    for start in range(0, len(tokens) - _STEP + 1, _STEP):
        names.append(name := hash((name, *tokens[start : start + _STEP])))
    return names


class RecentPrefixes:
    def __init__(self) -> None:
        self._names: OrderedDict[int, None] = OrderedDict()

    def add(self, names: Sequence[int]) -> None:
        for name in names:
            self._names[name] = None
            self._names.move_to_end(name)
        while len(self._names) > _REMEMBERED:
            self._names.popitem(last=False)

    def tokens_held(self, names: Sequence[int]) -> int:
        return _STEP * sum(name in self._names for name in names)
