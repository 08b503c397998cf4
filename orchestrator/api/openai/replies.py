"""GenerateResponses as OpenAI's choices."""

import secrets
import time
from collections import Counter
from collections.abc import Sequence
from types import MappingProxyType
from typing import NamedTuple

from orchestrator.api.http.dialect import Json
from orchestrator.api.http.guards import describe
from orchestrator.api.http.streams import DONE, event
from orchestrator.api.openai import logprobs
from specserve import v1

_ROLE = MappingProxyType({"role": "assistant", "refusal": None})
_OUTPUT_DETAILS = ("reasoning_tokens", "accepted_prediction_tokens", "rejected_prediction_tokens")


class Wanted(NamedTuple):
    choices: int  # for each prompt
    stream: bool
    usage: bool  # in a stream
    token_ids: bool
    prompt_logprobs: bool
    echoed_logprobs: bool


class _ChoicesReply:
    def __init__(self, wanted: Wanted, first: v1.GenerateResponse, prefix: str, kind: str) -> None:
        self._wanted = wanted
        self._envelope: Json = {
            "id": f"{prefix}-{secrets.token_hex(12)}",
            "object": kind,
            "created": int(time.time()),
            "model": first.model,
            "system_fingerprint": first.system_fingerprint,
        }
        if wanted.usage:
            self._envelope["usage"] = None  # until the last chunk
        self._totals: Counter[str] = Counter()

    def whole(self, responses: Sequence[v1.GenerateResponse]) -> Json:
        choices = [self._choice(*each) for each in enumerate(responses)]
        return self._envelope | {"choices": choices, "usage": self._usage()}

    def opening(self) -> list[bytes]:
        return []

    def add(self, index: int, part: v1.GenerateResponse) -> list[bytes]:
        return [event(self._envelope | {"choices": [self._choice(index, part)]})]

    def ending(self) -> list[bytes]:
        last = event(self._envelope | {"choices": [], "usage": self._usage()})
        return [last, DONE] if self._wanted.usage else [DONE]

    def failure(self, error: Exception) -> list[bytes]:
        return [event(describe(error)[1]), DONE]

    def _said(self, index: int, response: v1.GenerateResponse) -> Json:
        raise NotImplementedError

    def _choice(self, index: int, response: v1.GenerateResponse) -> Json:
        choice = {"index": index} | self._said(index, response)
        choice["finish_reason"] = response.finish_reason or None
        if self._wanted.token_ids:
            choice["token_ids"] = list(response.token_ids)
        if response.finish_reason:
            choice["seed"], usage = response.seed, response.usage
            names = ["completion_tokens", *_OUTPUT_DETAILS]
            if index % self._wanted.choices == 0:  # a prompt counts once, however many it has
                names += ["prompt_tokens", "cached_tokens"]
            self._totals.update({name: getattr(usage, name) for name in names})
        return choice

    def _usage(self) -> Json:
        totals = self._totals
        return {
            "prompt_tokens": totals["prompt_tokens"],
            "completion_tokens": totals["completion_tokens"],
            "total_tokens": totals["prompt_tokens"] + totals["completion_tokens"],
            "prompt_tokens_details": {"cached_tokens": totals["cached_tokens"]},
            "completion_tokens_details": {name: totals[name] for name in _OUTPUT_DETAILS},
        }


class ChatReply(_ChoicesReply):
    def __init__(self, wanted: Wanted, first: v1.GenerateResponse) -> None:
        kind = "chat.completion.chunk" if wanted.stream else "chat.completion"
        super().__init__(wanted, first, "chatcmpl", kind)

    def whole(self, responses: Sequence[v1.GenerateResponse]) -> Json:
        reply = super().whole(responses)
        if self._wanted.prompt_logprobs:
            reply["prompt_logprobs"] = logprobs.for_prompt(responses[0].prompt_logprobs)
        return reply

    def opening(self) -> list[bytes]:
        """OpenAI's SDK needs the choices to begin in order, and with no tokens."""
        empty = {"delta": _ROLE | {"content": ""}, "logprobs": None, "finish_reason": None}
        choices = ({"index": index} | empty for index in range(self._wanted.choices))
        return [event(self._envelope | {"choices": [choice]}) for choice in choices]

    def _said(self, index: int, response: v1.GenerateResponse) -> Json:
        said: Json = {"content": response.text}
        if response.reasoning_content:
            said["reasoning_content"] = response.reasoning_content
        if response.tool_calls:
            said |= {
                "content": response.text or None,
                "tool_calls": [*map(self._call, response.tool_calls)],
            }
        scores = logprobs.for_chat(response.logprobs) if response.logprobs else None
        message = {"delta": said} if self._wanted.stream else {"message": _ROLE | said}
        return message | {"logprobs": scores}

    def _call(self, call: v1.ToolCall) -> Json:
        described: Json = {"index": call.index} if self._wanted.stream else {}
        function = {"arguments": call.arguments}
        if call.id:
            described |= {"id": call.id, "type": "function"}
            function = {"name": call.name} | function
        return described | {"function": function}


class CompletionReply(_ChoicesReply):
    def __init__(self, wanted: Wanted, first: v1.GenerateResponse) -> None:
        super().__init__(wanted, first, "cmpl", "text_completion")
        self._echoed: Counter[int] = Counter()  # characters, by choice

    def _said(self, index: int, response: v1.GenerateResponse) -> Json:
        said: Json = {"text": response.prompt + response.text, "logprobs": None}
        self._echoed[index] += len(response.prompt)
        echoed = response.prompt_logprobs if self._wanted.echoed_logprobs else ()
        if echoed or response.logprobs:
            offsets = [entry.text_offset for entry in echoed]
            offsets += [entry.text_offset + self._echoed[index] for entry in response.logprobs]
            said["logprobs"] = logprobs.for_completion([*echoed, *response.logprobs], offsets)
        if self._wanted.prompt_logprobs:
            said["prompt_logprobs"] = logprobs.for_prompt(response.prompt_logprobs)
        return said
