"""A tokenizer's tokens as bytes. Output text, logprobs and grammars all read them here."""

import functools
import re
from types import MappingProxyType

from tokenizers import Tokenizer

# What reasoning models put around their thinking. It is text even where a tokenizer says otherwise.
THINKING_MARKERS = (("<think>", "</think>"), ("[THINK]", "[/THINK]"))

# A byte-level tokenizer writes a printable byte as itself, and numbers the others from U+0100.
_PRINTABLE = (*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100))
_OTHERS = tuple(byte for byte in range(256) if byte not in _PRINTABLE)
_BYTE_OF = MappingProxyType(
    {chr(byte): byte for byte in _PRINTABLE} | {chr(256 + i): b for i, b in enumerate(_OTHERS)}
)
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_SPELLING = re.compile(r"<[^<>]+>|\[[^\[\]]+\]")
# Where a special token must stand inside a text, it is a *mark*: a surrogate, which no decoded text
# has, and a character that gives its id.
MARK = re.compile("(\ud800.)")
_FIRST_ID = 0x10000


def mark(token: int) -> str:
    return "\ud800" + chr(_FIRST_ID + token)


def marked_token(text: str) -> int:
    return ord(text[1]) - _FIRST_ID


class Vocabulary:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, self._decoder = tokenizer, tokenizer.decoder
        self.added = tokenizer.get_added_tokens_decoder()
        markers = {marker for pair in THINKING_MARKERS for marker in pair}
        self.special = frozenset(
            token for token, e in self.added.items() if e.special and e.content not in markers
        )
        self._is_byte_level = self._decode("Ġa") == " a"
        self._has_byte_tokens = self._decode("<0x41>") == "A"
        self.text = functools.cache(self._text)

    def name(self, token: int) -> bytes:
        """Its text, or for a token that has none, something to show."""
        return self.text(token) or (self._tokenizer.id_to_token(token) or f"<[{token}]>").encode()

    def marked(self, text: str) -> str:
        """With marks for the special tokens that it spells."""

        def replace(match: re.Match[str]) -> str:
            token = self._tokenizer.token_to_id(match[0])
            return mark(token) if token in self.special else match[0]

        return _SPELLING.sub(replace, text)

    def texts(self, width: int) -> list[bytes]:
        return [*map(self._text, range(width))]

    def spell(self, text: str) -> list[int]:
        """The usual tokens for a text inside an output. They may not come to exactly that text."""
        if self._is_byte_level:
            tokens: list[int] = self._tokenizer.encode(text, add_special_tokens=False).ids
            return tokens
        # SentencePiece's earlier steps would put a space in front.
        return [token.id for token in self._tokenizer.model.tokenize(text.replace(" ", "▁"))]

    def _text(self, token: int) -> bytes:
        """What it adds to an output: nothing if it is special, or pads the output layer."""
        piece: str | None = self._tokenizer.id_to_token(token)
        if piece is None or token in self.special:
            return b""
        if self._is_byte_level:
            is_literal = token in self.added and self._tokenizer.model.token_to_id(piece) is None
            if is_literal or not _BYTE_OF.keys() >= set(piece):
                return piece.encode()
            return bytes(map(_BYTE_OF.__getitem__, piece))
        if self._has_byte_tokens and (match := _BYTE_TOKEN.fullmatch(piece)):
            return bytes.fromhex(match[1])
        return self._decode(piece).encode()

    def _decode(self, piece: str) -> str:
        """After another token, since a decoder drops the space in front of the first."""
        text: str = self._decoder.decode(["a", piece])[1:] if self._decoder else f" {piece}"
        return text
