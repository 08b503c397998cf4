"""Log probabilities in the shapes of OpenAI and vLLM."""

import math
from collections.abc import Sequence

from orchestrator.api.http.dialect import Json
from specserve import v1


def for_chat(entries: Sequence[v1.TokenLogprob]) -> Json:
    def token(entry: v1.TokenLogprob) -> Json:
        data = [] if entry.is_special else list(entry.token_bytes)  # so that they join to the text
        return {"token": _text(entry), "logprob": _finite(entry), "bytes": data}

    content = [token(entry) | {"top_logprobs": [*map(token, entry.top)]} for entry in entries]
    return {"content": content, "refusal": None}


def for_completion(entries: Sequence[v1.TokenLogprob], offsets: list[int]) -> Json:
    def name(entry: v1.TokenLogprob) -> str:
        """Part of a character is spelt as OpenAI does here, where no field has the bytes."""
        if (text := _text(entry)).encode() == entry.token_bytes:
            return text
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in entry.token_bytes)

    def alternatives(entry: v1.TokenLogprob) -> Json | None:
        if math.isnan(entry.logprob):
            return None
        values: Json = {}
        for other in entry.top:  # two tokens may have one text
            values.setdefault(name(other), _finite(other))
        return values | {name(entry): _finite(entry)}

    return {
        "tokens": [*map(name, entries)],
        "token_logprobs": [*map(_finite, entries)],
        "top_logprobs": [*map(alternatives, entries)],
        "text_offset": offsets,
    }


def for_prompt(entries: Sequence[v1.TokenLogprob]) -> list[Json | None]:
    """vLLM's `prompt_logprobs`. A token that is not among the alternatives has no rank."""

    def describe(entry: v1.TokenLogprob) -> Json:
        ranked = [(None, entry), *enumerate(entry.top, 1)]
        return {
            str(each.token_id): {
                "logprob": _finite(each),
                "rank": rank,
                "decoded_token": _text(each),
            }
            for rank, each in ranked
        }

    return [None, *map(describe, entries[1:])]


def _text(entry: v1.TokenLogprob) -> str:
    return entry.token_bytes.decode(errors="backslashreplace")


def _finite(entry: v1.TokenLogprob) -> float | None:
    """JSON has no infinity. A prompt's first token has no value at all."""
    return None if math.isnan(entry.logprob) else max(-9999.0, entry.logprob)
