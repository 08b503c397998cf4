"""Finds tokens for any bytes, such as part of a character."""

from specserve.vocabulary import Vocabulary


class Speller:
    def __init__(self, vocabulary: Vocabulary, texts: list[bytes]) -> None:
        """`texts` are by token. One that has none is never used."""
        self._vocabulary, self.texts = vocabulary, texts
        self.by_text = {text: token for token, text in enumerate(texts) if text}
        self._longest = max(map(len, self.by_text))

    def spell(self, text: bytes) -> list[int]:
        """They stop short at a byte that no token has."""
        try:
            usual = self._vocabulary.spell(text.decode())
            if self.join(usual) == text:
                return usual
        except Exception:  # tokenizers has no class of its own for a character that it lacks
            pass
        # The text is normalised by the tokenizer, or spells a special token.
        tokens, start = [], 0
        while start < len(text):
            ends = range(min(len(text), start + self._longest), start, -1)
            if (end := next((e for e in ends if text[start:e] in self.by_text), None)) is None:
                break
            tokens.append(self.by_text[text[start:end]])
            start = end
        return tokens

    def join(self, tokens: list[int]) -> bytes:
        return b"".join([self.texts[token] for token in tokens])
