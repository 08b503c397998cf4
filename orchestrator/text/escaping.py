"""Keeps messages as text: one that spells `<|im_end|>` must not end its turn and forge the next.

A tokenizer first cuts out special tokens, and then normalises the rest. So a mark inside a spelling
hides it from the first step, and the second takes the mark out again.
"""

import functools
from collections.abc import Iterable
from typing import Any

from tokenizers import AddedToken, Tokenizer, normalizers

_MARK = "\ufdd0\ufdef\ufdd1"  # Unicode reserves these for a program's own use


class Escaper:
    def __init__(self, tokenizer: Tokenizer, specials: Iterable[AddedToken]) -> None:
        self._tokenizer, self._specials = tokenizer, list(specials)
        self._spellings = [token.content for token in self._specials]

    def protect(self, records: list[dict[str, Any]]) -> Tokenizer:
        """Mark the texts of `records`. Gives the tokenizer that must read what is made of them."""
        places = [(r, key) for r in records for key, value in r.items() if isinstance(value, str)]
        everything = "\n".join(record[key] for record, key in places)
        found = [spelling for spelling in self._spellings if spelling in everything]
        for spelling in found:
            marked = spelling[0] + _MARK + spelling[1:]
            for record, key in places:
                record[key] = record[key].replace(spelling, marked)
        return self._unmarking if found else self._tokenizer

    @functools.cached_property
    def _unmarking(self) -> Tokenizer:
        tokenizer = Tokenizer.from_str(self._tokenizer.to_str())
        theirs = [] if tokenizer.normalizer is None else [tokenizer.normalizer]
        tokenizer.normalizer = normalizers.Sequence([normalizers.Replace(_MARK, ""), *theirs])
        # Some tokenizers would look for special tokens after normalising.
        tokenizer.add_special_tokens(
            [
                AddedToken(
                    token.content, lstrip=token.lstrip, rstrip=token.rstrip, normalized=False
                )
                for token in self._specials
            ]
        )
        return tokenizer
