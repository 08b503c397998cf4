"""A vocabulary in the form that llguidance takes."""

from specserve.spelling import Speller
from specserve.vocabulary import Vocabulary


class GrammarTokens:
    """Left to itself, llguidance would take every added token like <this> for special."""

    bos_token_id = None

    def __init__(self, vocabulary: Vocabulary, width: int, eos_tokens: list[int]) -> None:
        self.eos_token_id, texts = eos_tokens[0], vocabulary.texts(width)
        for token in eos_tokens:
            texts[token] = b""
        self.speller = Speller(vocabulary, texts)
        self.special_token_ids = [token for token, text in enumerate(texts) if not text]
        # llguidance's mark, which no text has.
        self.tokens = [text or b"\xff<[%d]>" % token for token, text in enumerate(texts)]

    def __call__(self, text: bytes) -> list[int]:
        """The tokens that a grammar forces for a text."""
        return self.speller.spell(text)
