"""An output as a Response, or as its events."""

import secrets
import time
from collections.abc import Iterator, Sequence
from types import MappingProxyType
from typing import Any

from pydantic_core import from_json

from orchestrator.api.http.blocks import Block, BlockReply
from orchestrator.api.http.dialect import Json
from orchestrator.api.http.guards import describe
from orchestrator.api.http.streams import event
from specserve import v1

# For each kind of block: the start of its id, and the events for its text.
_NAMES = MappingProxyType(
    {
        "thinking": ("rs", "reasoning_text"),
        "text": ("msg", "output_text"),
        "call": ("fc", "function_call_arguments"),
    }
)


class ResponseReply(BlockReply):
    def __init__(self, first: v1.GenerateResponse, settings: Json, tools: bytes) -> None:
        super().__init__(first)
        self._tools = tools  # as JSON, since a stream repeats them three times
        self._id, self._sequence = secrets.token_hex(12), -1
        self._place: Json = {}  # of the open block, in each of its events
        self._envelope: Json = settings | {
            "id": f"resp_{self._id}",
            "object": "response",
            "created_at": int(time.time()),
            "model": first.model,
            "status": "in_progress",
            "output": [],
            "metadata": {},
            "store": False,
            **dict.fromkeys(("error", "incomplete_details", "previous_response_id", "usage")),
        }

    def whole(self, responses: Sequence[v1.GenerateResponse]) -> Json:
        return super().whole(responses) | {"tools": from_json(self._tools)}

    def summary(self) -> Json:
        usage, is_cut = self.last.usage, self.last.finish_reason == "length"
        return self._envelope | {
            "status": "incomplete" if is_cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "output": [*map(self._item, self.blocks)],
            "usage": {
                "input_tokens": usage.prompt_tokens,
                "input_tokens_details": {"cached_tokens": usage.cached_tokens},
                "output_tokens": usage.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
                "total_tokens": usage.total_tokens,
            },
        }

    def opening(self) -> list[bytes]:
        return [self._state(name, self._envelope) for name in ("created", "in_progress")]

    def opened(self, block: Block) -> Iterator[bytes]:
        item = self._item(block) | {"status": "in_progress"}
        self._place = {"item_id": item["id"], "output_index": block.index}
        empty: Json = {"content": []} if block.kind != "call" else {}
        yield self._event("output_item.added", output_index=block.index, item=item | empty)
        if block.kind != "call":
            self._place["content_index"] = 0
            yield self._event("content_part.added", **self._place, part=_part(block))
        if block.kind == "text":
            self._place["logprobs"] = []

    def grown(self, block: Block, piece: str) -> bytes:
        return self._event(f"{_NAMES[block.kind][1]}.delta", **self._place, delta=piece)

    def closed(self, block: Block) -> Iterator[bytes]:
        done = f"{_NAMES[block.kind][1]}.done"
        if block.kind == "call":
            yield self._event(done, **self._place, name=block.name, arguments=block.text)
        else:
            yield self._event(done, **self._place, text=block.text)
            self._place.pop("logprobs", None)
            yield self._event("content_part.done", **self._place, part=_part(block))
        yield self._event("output_item.done", output_index=block.index, item=self._item(block))

    def ending(self) -> list[bytes]:
        response = self.summary()
        return [self._state(response["status"], response)]

    def failure(self, error: Exception) -> list[bytes]:
        reason = {"code": "server_error", "message": describe(error)[1]["error"]["message"]}
        response = self._envelope | {"status": "failed", "error": reason}
        return [self._state("failed", response)]

    def _state(self, kind: str, response: Json) -> bytes:
        """The tools come first, so no user's text can be taken for their place."""
        data = self._event(kind, response={"tools": None} | response)
        return data.replace(b"null", self._tools, 1)

    def _event(self, kind: str, /, **fields: Any) -> bytes:
        self._sequence += 1
        fields["type"], fields["sequence_number"] = f"response.{kind}", self._sequence
        return event(fields, fields["type"])

    def _item(self, block: Block) -> Json:
        is_cut = self.last.finish_reason == "length" and block is self.blocks[-1]
        item: Json = {"id": f"{_NAMES[block.kind][0]}_{self._id}{block.index}"}
        item["status"] = "incomplete" if is_cut else "completed"
        if block.kind == "call":
            call = {"call_id": block.id, "name": block.name, "arguments": block.text}
            return item | {"type": "function_call"} | call
        if block.kind == "thinking":
            return item | {"type": "reasoning", "summary": [], "content": [_part(block)]}
        return item | {"type": "message", "role": "assistant", "content": [_part(block)]}


def _part(block: Block) -> Json:
    part = {"type": _NAMES[block.kind][1], "text": block.text}
    return part | {"annotations": [], "logprobs": []} if block.kind == "text" else part
