"""Keeps messages as text: one that spells `<|im_end|>` must not end its turn and forge the next.

A tokenizer first cuts out special tokens, and then normalises the rest. So a mark inside a spelling
hides it from the first step, and the second takes the mark out again.
"""

import functools
from collections.abc import Collection
from typing import Any

from tokenizers import AddedToken, Tokenizer, normalizers

from specserve.grammar.subschemas import flatten

_MARK = "\ufdd0\ufdef\ufdd1"  # Unicode reserves these for a program's own use


class Escaper:
    def __init__(self, tokenizer: Tokenizer, added: Collection[AddedToken]) -> None:
        self._tokenizer = tokenizer
        self._markup = [t for t in added if t.special or t.content.startswith(("<", "["))]
        self._special = [token.content for token in added if token.special]
        self._all = [token.content for token in self._markup]

    def mark(self, messages: list[Any], untrusted: list[Any]) -> bool:
        """Mark the texts in these JSON values, and say whether any needed it.

        In `untrusted`, even a token that is not special, such as Qwen's <tool_call>, stays text.
        """
        return _hide(messages, self._special) | _hide(untrusted, self._all)

    def reader(self, has_marks: bool) -> Tokenizer:
        return self._unmarking if has_marks else self._tokenizer

    @functools.cached_property
    def _unmarking(self) -> Tokenizer:
        tokenizer = Tokenizer.from_str(self._tokenizer.to_str())
        theirs = [] if tokenizer.normalizer is None else [tokenizer.normalizer]
        # A template that prints a dict escapes the marks in it.
        ours = [normalizers.Replace(mark, "") for mark in (_MARK, ascii(_MARK)[1:-1])]
        tokenizer.normalizer = normalizers.Sequence([*ours, *theirs])
        # Some tokenizers would look for special tokens after normalising.
        tokenizer.add_special_tokens(
            [
                AddedToken(
                    token.content, lstrip=token.lstrip, rstrip=token.rstrip, normalized=False
                )
                for token in self._markup
            ]
        )
        return tokenizer


def _hide(values: list[Any], spellings: list[str]) -> bool:
    inner = flatten(values)
    keys = (key for value in inner if isinstance(value, dict) for key in value)
    everything = "\n".join([*keys, *(value for value in inner if isinstance(value, str))])
    found = [spelling for spelling in spellings if spelling in everything]

    def hidden(value: Any) -> Any:
        for spelling in found if isinstance(value, str) else ():
            value = value.replace(spelling, spelling[0] + _MARK + spelling[1:])
        return value

    for value in inner if found else ():
        if isinstance(value, list):
            value[:] = map(hidden, value)
        elif isinstance(value, dict):
            items = [(hidden(key), hidden(item)) for key, item in value.items()]
            value.clear()
            value.update(items)
    return bool(found)
