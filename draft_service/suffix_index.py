"""Finds where the end of a text has occurred before, and what came next."""

_LONGEST_MATCH = 16  # a longer match predicts no better
_RECENT_PAIRS, _RECENT_SINGLES = 8, 2  # occurrences that are looked at


class SuffixIndex:
    def __init__(self) -> None:
        self._tokens: list[int] = []
        self._indexed = 1
        self._following: dict[tuple[int, ...], list[int]] = {}  # 1 or 2 tokens -> next positions

    def update(self, tokens: list[int]) -> None:
        """Index what `tokens` has gained since the last call."""
        self._tokens = tokens
        for position in range(self._indexed, len(tokens)):
            last = tokens[position - 1]
            self._following.setdefault((last,), []).append(position)
            if position > 1:
                self._following.setdefault((tokens[position - 2], last), []).append(position)
        self._indexed = max(1, len(tokens))

    def continuations(self, guesses: list[int]) -> dict[int, int]:
        """Tokens that have followed the end of `tokens + guesses`, with the length of the match.

        The longest match comes first, and among equals the latest.
        """
        tokens = self._tokens
        ending = (tokens[-_LONGEST_MATCH:] + guesses)[: -_LONGEST_MATCH - 1 : -1]  # reversed
        positions = self._following.get(tuple(ending[1::-1]), [])[-_RECENT_PAIRS:]
        positions = positions or self._following.get((ending[0],), [])[-_RECENT_SINGLES:]
        matches = []
        for position in positions:
            length, longest = 1, min(len(ending), position)
            while length < longest and tokens[position - 1 - length] == ending[length]:
                length += 1
            matches.append((length, position))
        found: dict[int, int] = {}
        for length, position in sorted(matches, reverse=True):
            found.setdefault(tokens[position], length)
        return found
