"""GenerateResponses in OpenAI's shapes."""

import secrets
import time
from collections import Counter
from collections.abc import Sequence
from types import MappingProxyType
from typing import Any

from orchestrator.api.openai.requests import Chat, Generation
from specserve import v1

Json = dict[str, Any]
_ROLE = MappingProxyType({"role": "assistant", "refusal": None})


class Reply:
    """The answer to one HTTP request, whole or as chunks."""

    def __init__(self, body: Generation, first: v1.GenerateResponse) -> None:
        self._body, self._is_chat = body, isinstance(body, Chat)
        chat_kind = "chat.completion.chunk" if body.stream else "chat.completion"
        self._envelope: Json = {
            "id": f"{'chatcmpl' if self._is_chat else 'cmpl'}-{secrets.token_hex(12)}",
            "object": chat_kind if self._is_chat else "text_completion",
            "created": int(time.time()),
            "model": first.model,
            "system_fingerprint": first.system_fingerprint,
        }
        if body.stream_options.include_usage:
            self._envelope["usage"] = None  # until the last chunk
        self._totals: Counter[str] = Counter()

    def wrap(self, choices: list[Json], with_usage: bool = False) -> Json:
        usage = {"usage": self._usage()} if with_usage else {}
        return self._envelope | {"choices": choices} | usage

    def openings(self) -> list[Json]:
        """OpenAI's SDK needs the choices of a chat to begin in order, and with no tokens."""
        empty = {"delta": _ROLE | {"content": ""}, "logprobs": None, "finish_reason": None}
        indices = range(self._body.n if self._is_chat else 0)
        return [self.wrap([{"index": index} | empty]) for index in indices]

    def choice(self, index: int, response: v1.GenerateResponse) -> Json:
        choice: Json = {"index": index}
        said = {"content": response.text}
        if response.reasoning_content:
            said["reasoning_content"] = response.reasoning_content
        if not self._is_chat:
            choice["text"] = response.text
        elif self._body.stream:
            choice["delta"] = said
        else:
            choice["message"] = _ROLE | said
        describe = _chat_logprobs if self._is_chat else _completion_logprobs
        choice["logprobs"] = describe(response.logprobs) if response.logprobs else None
        choice["finish_reason"] = response.finish_reason or None
        if self._body.return_token_ids:
            choice["token_ids"] = list(response.token_ids)
        if response.finish_reason:
            choice["seed"] = response.seed
            self._count(index, response.usage)
        return choice

    def _count(self, index: int, usage: v1.Usage) -> None:
        self._totals.update(completion=usage.completion_tokens, reasoning=usage.reasoning_tokens)
        if index % self._body.n == 0:  # a prompt counts once, however many choices it has
            self._totals.update(prompt=usage.prompt_tokens, cached=usage.cached_tokens)

    def _usage(self) -> Json:
        totals = self._totals
        return {
            "prompt_tokens": totals["prompt"],
            "completion_tokens": totals["completion"],
            "total_tokens": totals["prompt"] + totals["completion"],
            "prompt_tokens_details": {"cached_tokens": totals["cached"]},
            "completion_tokens_details": {
                "reasoning_tokens": totals["reasoning"],
                # These count the caller's `prediction`, which is not used, and never our draft.
                "accepted_prediction_tokens": 0,
                "rejected_prediction_tokens": 0,
            },
        }


def _chat_logprobs(entries: Sequence[v1.TokenLogprob]) -> Json:
    def token(entry: v1.TokenLogprob) -> Json:
        data = [] if entry.is_special else list(entry.token_bytes)  # so that they join to the text
        return {"token": _text(entry), "logprob": _finite(entry), "bytes": data}

    content = [token(entry) | {"top_logprobs": [*map(token, entry.top)]} for entry in entries]
    return {"content": content, "refusal": None}


def _completion_logprobs(entries: Sequence[v1.TokenLogprob]) -> Json:
    def name(entry: v1.TokenLogprob) -> str:
        """Part of a character is spelt as OpenAI does here, where no field has the bytes."""
        if (text := _text(entry)).encode() == entry.token_bytes:
            return text
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in entry.token_bytes)

    def alternatives(entry: v1.TokenLogprob) -> Json:
        values: Json = {}
        for other in entry.top:  # two tokens may have one text
            values.setdefault(name(other), _finite(other))
        return values | {name(entry): _finite(entry)}

    return {
        "tokens": [*map(name, entries)],
        "token_logprobs": [*map(_finite, entries)],
        "top_logprobs": [*map(alternatives, entries)],
        "text_offset": [entry.text_offset for entry in entries],
    }


def _text(entry: v1.TokenLogprob) -> str:
    return entry.token_bytes.decode(errors="backslashreplace")


def _finite(entry: v1.TokenLogprob) -> float:
    return max(-9999.0, entry.logprob)  # JSON has no infinity
