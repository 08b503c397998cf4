"""Prompts for filling in the middle of a text."""

from tokenizers import Tokenizer

from orchestrator.fleet.served_model import ServedModel
from specserve.errors import InvalidRequest

# A model's own is the first whose tokens it has. 0 and 1 stand for the prefix and the suffix.
_LAYOUTS: tuple[tuple[str | int, ...], ...] = (
    ("<|fim_prefix|>", 0, "<|fim_suffix|>", 1, "<|fim_middle|>"),  # Qwen, CodeGemma
    ("<fim_prefix>", 0, "<fim_suffix>", 1, "<fim_middle>"),  # StarCoder, Granite
    (
        "<\uff5cfim▁begin\uff5c>",
        0,
        "<\uff5cfim▁hole\uff5c>",
        1,
        "<\uff5cfim▁end\uff5c>",
    ),  # DeepSeek
    ("[SUFFIX]", 1, "[PREFIX]", 0),  # Codestral
)


def with_suffix(prefix: str, suffix: str, model: ServedModel) -> tuple[Tokenizer, str]:
    added, texts = {token.content for token in model.vocabulary.added.values()}, [prefix, suffix]
    for layout in _LAYOUTS:
        if all(part in added for part in layout if isinstance(part, str)):
            tokenizer = model.escaper.reader(model.escaper.mark([], texts))
            return tokenizer, "".join(texts[p] if isinstance(p, int) else p for p in layout)
    raise InvalidRequest(f"suffix needs a model with infill tokens, and {model.name} has none")
