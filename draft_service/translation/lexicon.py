"""One tokenizer, from tokens to bytes and back. An added token's bytes are its name."""

import re
from collections.abc import Iterable

from tokenizers import Tokenizer

from specserve.spelling import Speller
from specserve.vocabulary import Vocabulary

_LONGEST_WORD = 8  # tokens that a later text may change
# Parts of characters, as `surrogateescape` shows them, and what may be an added token.
_APART = re.compile(r"([\udc80-\udcff]+|<[^<>\s]+>|\[[^\[\]\s]+\])")


class Lexicon:
    def __init__(self, tokenizer: Tokenizer) -> None:
        vocabulary = Vocabulary(tokenizer)
        self.texts = vocabulary.texts(max(tokenizer.get_vocab().values()) + 1)
        for token in vocabulary.special:
            self.texts[token] = vocabulary.added[token].content.encode()
        self._speller = Speller(vocabulary, self.texts)
        self._added = {added.content for added in vocabulary.added.values()}

    def text(self, tokens: Iterable[int]) -> bytes:
        """The padding of an output layer has none."""
        texts = self.texts
        return b"".join([texts[token] for token in tokens if token < len(texts)])

    def spell(self, text: bytes) -> list[int]:
        runs = [""]
        for part in _APART.split(text.decode(errors="surrogateescape")):
            if part in self._added or "\udc80" <= part[:1] <= "\udcff":
                runs += [part, ""]
            else:
                runs[-1] += part
        return [token for run in runs if run for token in self._spell_run(run)]

    def extend(self, tokens: list[int], text: bytes) -> tuple[int, list[int]]:
        """How many of the tokens stay once the text follows them, and those that come after.

        The last word is spelt again, since the text may merge with it.
        """
        keep, least = len(tokens), max(0, len(tokens) - _LONGEST_WORD)
        while keep > least and (text[:1] != b" " or self.texts[tokens[keep - 1]][-1:].isspace()):
            keep -= 1
            text = self.texts[tokens[keep]] + text
        new, same = self.spell(text), 0
        while same < len(new) and tokens[keep + same : keep + same + 1] == [new[same]]:
            same += 1
        return keep + same, new[same:]

    def _spell_run(self, run: str) -> list[int]:
        text = run.encode(errors="surrogateescape")
        token = self._speller.by_text.get(text)
        return self._speller.spell(text) if token is None else [token]
