"""A GGUF file's tokenizer. The file only names how it splits text, so an unknown way is refused."""

import json
from collections.abc import Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, normalizers, processors
from tokenizers import pre_tokenizers as splitters
from tokenizers.models import BPE

_KEY = "tokenizer.ggml."
_LEAD, _SPACES = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SUFFIX = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_WORDS, _SIGNS = rf"{_SUFFIX}|{_LEAD}\p{{L}}+", r" ?[^\s\p{L}\p{N}]+"
_GPT2 = rf"'s|'t|'re|'ve|'m|'ll|'d| ?\p{{L}}+| ?\p{{N}}+|{_SIGNS}|\s+(?!\S)|\s+"
_LLAMA3 = rf"{_WORDS}|\p{{N}}{{1,3}}|{_SIGNS}[\r\n]*|{_SPACES}"
_QWEN2 = rf"{_WORDS}|\p{{N}}|{_SIGNS}[\r\n]*|{_SPACES}"
_MARKED = rf"{_SUFFIX}|{_LEAD}[\p{{L}}\p{{M}}]+"
_QWEN35 = rf"{_MARKED}|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_SPACES}"
_CASED = f"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*"
_TEKKEN = rf"{_CASED}|\p{{N}}|{_SIGNS}[\r\n/]*|{_SPACES}"
_O200K = rf"(?:{_CASED}){_SUFFIX}?|\p{{N}}{{1,3}}|{_SIGNS}[\r\n/]*|{_SPACES}"
_PATTERNS = MappingProxyType(
    {"gpt-2": (_GPT2,), "smollm": (r"\p{N}", _GPT2), "tekken": (_TEKKEN,), "gpt-4o": (_O200K,)}
    | dict.fromkeys(("llama-bpe", "llama3", "llama-v3"), (_LLAMA3,))
    | dict.fromkeys(("qwen2", "deepseek-r1-qwen"), (_QWEN2,))
    | {"qwen35": (_QWEN35,)}
)
# The file names one end token, where a model may have several.
_ENDS = (
    *("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>"),
    *("<|return|>", "<|call|>", "<eos>", "<turn|>", "<|tool_response>"),
)
_ADDED = (TokenType.CONTROL, TokenType.UNKNOWN, TokenType.USER_DEFINED)


def save(metadata: Mapping[str, Any], folder: Path) -> None:
    tokens, kinds = metadata[f"{_KEY}tokens"], metadata[f"{_KEY}token_type"]
    # Those that only pad the output layer stay out, as they do of a tokenizer.json.
    count = max(index for index, kind in enumerate(kinds) if kind != TokenType.UNUSED) + 1
    vocabulary = {token: index for index, token in enumerate(tokens[:count])}
    roles = {
        role: tokens[metadata[key]]
        for role, name in (("bos", "bos"), ("eos", "eos"), ("unk", "unknown"), ("pad", "padding"))
        if (key := f"{_KEY}{name}_token_id") in metadata
    }
    if (model := metadata[f"{_KEY}model"]) == "gpt2":
        tokenizer, adds_bos = _byte_level(metadata, vocabulary)
    elif model in ("llama", "gemma4"):
        tokenizer, adds_bos = _sentencepiece(metadata, vocabulary, roles.get("unk")), True
    else:
        raise ValueError(f"its tokenizer is of the kind {model!r}, not gpt2, llama or gemma4")
    # Gemma's markers of calls and thinking are special too. The converter only wants them printed.
    visible = None if model == "gemma4" else TokenType.USER_DEFINED
    tokenizer.add_tokens(
        [
            AddedToken(token, normalized=False, special=kind != visible)
            for token, kind in zip(tokens, kinds, strict=True)
            if kind in _ADDED
        ]
    )
    if metadata.get(f"{_KEY}add_bos_token", adds_bos) and (bos := roles.get("bos")):
        start = {"id": "bos", "ids": [vocabulary[bos]], "tokens": [bos]}
        tokenizer.post_processor = processors.TemplateProcessing("bos $A", special_tokens=[start])
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    config = {f"{role}_token": token for role, token in roles.items()}
    config["chat_template"] = metadata.get("tokenizer.chat_template")
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def end_tokens(metadata: Mapping[str, Any]) -> list[int]:
    pairs = enumerate(zip(metadata[f"{_KEY}tokens"], metadata[f"{_KEY}token_type"], strict=True))
    spelt = (index for index, (token, kind) in pairs if kind in _ADDED and token in _ENDS)
    named = (metadata.get(f"{_KEY}{role}_token_id") for role in ("eos", "eot", "eom"))
    return sorted({*spelt, *(token for token in named if token is not None)})


def _byte_level(metadata: Mapping[str, Any], vocabulary: dict[str, int]) -> tuple[Tokenizer, bool]:
    """With whether such a tokenizer starts a text with its own token."""
    if (name := metadata[f"{_KEY}pre"]) not in _PATTERNS:
        raise ValueError(f"its tokenizer splits as {name!r}; supported are {', '.join(_PATTERNS)}")
    patterns = _PATTERNS[name]
    is_tiktoken = patterns[0] in (_LLAMA3, _TEKKEN)
    merges = _stated_merges(metadata)
    tokenizer = Tokenizer(BPE(vocabulary, merges, ignore_merges=is_tiktoken or name == "gpt-4o"))
    if patterns[0] in (_QWEN2, _QWEN35):
        tokenizer.normalizer = normalizers.NFC()
    steps = [splitters.Split(Regex(pattern), "isolated") for pattern in patterns]
    to_bytes = splitters.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = splitters.Sequence([*steps, to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer, is_tiktoken


def _sentencepiece(
    metadata: Mapping[str, Any], vocabulary: dict[str, int], unknown: str | None
) -> Tokenizer:
    is_stated = metadata[f"{_KEY}model"] == "gemma4"
    merges = _stated_merges(metadata) if is_stated else _scored_merges(metadata, vocabulary)
    model = BPE(vocabulary, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True)
    tokenizer, has_prefix = Tokenizer(model), metadata.get(f"{_KEY}add_space_prefix", True)
    before = [normalizers.Prepend("▁")] * has_prefix
    tokenizer.normalizer = normalizers.Sequence([*before, normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, *[decoders.Strip(" ", 1, 0)] * has_prefix])
    return tokenizer


def _stated_merges(metadata: Mapping[str, Any]) -> list[Any]:
    return [tuple(merge.split(" ")) for merge in metadata[f"{_KEY}merges"]]


def _scored_merges(metadata: Mapping[str, Any], vocabulary: dict[str, int]) -> list[Any]:
    scores = metadata[f"{_KEY}scores"]
    return [
        (token[:cut], token[cut:])
        for token in sorted(vocabulary, key=lambda token: -scores[vocabulary[token]])
        for cut in range(1, len(token))
        if token[:cut] in vocabulary and token[cut:] in vocabulary
    ]
