"""A vocabulary in the form that llguidance takes."""

from specserve.vocabulary import Vocabulary


class GrammarTokens:
    """Left to itself, llguidance would take every added token like <this> for special."""

    bos_token_id = None

    def __init__(self, vocabulary: Vocabulary, width: int, eos_tokens: list[int]) -> None:
        self._vocabulary, self.eos_token_id = vocabulary, eos_tokens[0]
        self.tokens = vocabulary.texts(width)
        for token in eos_tokens:
            self.tokens[token] = b""
        self._by_text = {text: token for token, text in enumerate(self.tokens) if text}
        self._longest = max(map(len, self._by_text))
        self.special_token_ids = [token for token, text in enumerate(self.tokens) if not text]
        for token in self.special_token_ids:
            self.tokens[token] = b"\xff<[%d]>" % token  # llguidance's mark, which no text has

    def __call__(self, text: bytes) -> list[int]:
        """The tokens that a grammar forces for a text."""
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
            if (end := next((e for e in ends if text[start:e] in self._by_text), None)) is None:
                break
            tokens.append(self._by_text[text[start:end]])
            start = end
        return tokens

    def join(self, tokens: list[int]) -> bytes:
        return b"".join(self.tokens[token] for token in tokens)
