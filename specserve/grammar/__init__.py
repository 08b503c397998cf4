"""Structured output: turns a constraint into the set of tokens that may come next."""

import functools
import re
from collections.abc import Sequence

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from specserve import v1
from specserve.errors import InvalidRequest, require
from specserve.grammar.lark import to_lark
from specserve.grammar.tokens import GrammarTokens
from specserve.vocabulary import Vocabulary

_GRAMMARS_REMEMBERED = 16
_REASON_CHARACTERS = 500
_NO_TOKEN = "the model has no token that could go on with it"


class Grammars:
    """One model's compiled grammars. Indexing its tokens takes a moment, so it waits for a need."""

    def __init__(self, vocabulary: Vocabulary, width: int, eos_tokens: Sequence[int]) -> None:
        self._vocabulary, self.width, self._eos_tokens = vocabulary, width, list(eos_tokens)
        self.mask_bytes = -(-width // 32) * 4
        # A large grammar takes long to compile. The matchers are shared, so use only copies.
        self.compile = functools.lru_cache(_GRAMMARS_REMEMBERED)(self._compile)

    def allows_start(self, constraint: bytes, text: str) -> bool:
        if choices := v1.Decoding.FromString(constraint).constraint.choices.values:
            return any(choice.startswith(text) for choice in choices)
        return not self.after(constraint, text).is_error()

    def after(self, constraint: bytes, text: str) -> LLMatcher:
        """A matcher of one's own, that has read `text`."""
        matcher = self.compile(constraint).deep_copy()
        if text:
            matcher.consume_tokens(self._index.greedy_tokenize(text))
        return matcher

    @functools.cached_property
    def _index(self) -> LLTokenizer:
        return LLTokenizer(TokenizerWrapper(self._tokens), eos_token=self._eos_tokens)

    @functools.cached_property
    def _tokens(self) -> GrammarTokens:
        return GrammarTokens(self._vocabulary, self.width, self._eos_tokens)

    def _spell(self, text: bytes) -> list[int]:
        tokens = self._tokens(text)
        require(self._tokens.speller.join(tokens) == text, f"constraint: {_NO_TOKEN}")
        return tokens

    def _compile(self, constraint: bytes) -> LLMatcher:
        """`constraint` is as in `Decoding`."""
        require(self._eos_tokens, "constraint needs a model that has an end token")
        message, limits = v1.Decoding.FromString(constraint), LLParserLimits(verbose_errors=False)
        lark = to_lark(message.constraint, message.thinking, self._spell, self._vocabulary)
        matcher = LLMatcher(
            self._index, LLMatcher.grammar_from_lark(lark), log_level=0, limits=limits
        )
        _mask(matcher.deep_copy())  # refuses at once a grammar that allows no text
        return matcher


class GrammarState:
    """Follows one output. It is rebuilt from the tokens wherever a session is."""

    def __init__(self, grammars: Grammars, constraint: bytes, lead: str = "") -> None:
        self._grammars, self._constraint, self._lead, self._consumed = grammars, constraint, lead, 0

    def allowed(self, output: Sequence[int], drafted: list[int]) -> bytes:
        """A bit for each token: 0 if it cannot follow. All 1 if `drafted` broke it already."""
        size = self._grammars.mask_bytes
        if new := output[self._consumed :]:
            self._matcher.consume_tokens(list(new))
            self._consumed = len(output)
        matcher = (
            self._matcher.deep_copy()
        )  # a draft token must not leave a trace, not even an error
        if not matcher.is_error() and matcher.try_consume_tokens(drafted) < len(drafted):
            return b"\xff" * size
        try:
            return _mask(matcher)[:size]
        except InvalidRequest:
            if drafted:  # the output may never come that way, and it will fail then if it does
                return bytes(size)
            raise

    @functools.cached_property
    def _matcher(self) -> LLMatcher:
        return self._grammars.after(self._constraint, self._lead)


def _mask(matcher: LLMatcher) -> bytes:
    mask = matcher.compute_bitmask()
    if matcher.is_error():
        raise InvalidRequest(f"constraint: {_reason(matcher.get_error())}")
    return mask


def _reason(error: str) -> str:
    """Without the quoted grammar, which is ours and may be far longer than a status can be."""
    if "NoExtension" in error:
        return _NO_TOKEN
    if explained := re.search(r"^error: (.*)", error, re.MULTILINE):
        return f"a regular expression is not valid: {explained[1]}"
    lines = (line for line in error.splitlines() if not re.match(r"\s*(\d+ \||\^+$)", line))
    reason = re.sub(
        r"^at \d+\(\d+\): |failed to compile JSON schema: |<non-verbose/>", "", " ".join(lines)
    )
    reason, half = " ".join(reason.split()), _REASON_CHARACTERS // 2
    return reason if len(reason) <= 2 * half else f"{reason[:half]} ... {reason[-half:]}"
