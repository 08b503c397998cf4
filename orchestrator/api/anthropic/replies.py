"""An output as a Message, or as its events."""

import secrets
from types import MappingProxyType
from typing import Any

from pydantic_core import from_json

from orchestrator.api.anthropic.errors import describe
from orchestrator.api.http.blocks import Block, BlockReply
from orchestrator.api.http.dialect import Json
from orchestrator.api.http.streams import event
from specserve import v1

_REASONS = MappingProxyType({"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"})
_DELTAS = MappingProxyType(
    {
        "thinking": ("thinking_delta", "thinking"),
        "text": ("text_delta", "text"),
        "call": ("input_json_delta", "partial_json"),
    }
)
_SIGNATURE = "unsigned"  # clients drop thinking that has none


class MessageReply(BlockReply):
    def __init__(self, first: v1.GenerateResponse) -> None:
        super().__init__(first)
        self._envelope: Json = {"id": f"msg_{secrets.token_hex(12)}", "type": "message"}
        self._envelope |= {"role": "assistant", "model": first.model}

    def summary(self) -> Json:
        content = [*map(_content, self.blocks)]
        return self._envelope | {"content": content, "usage": self._usage()} | self._stop()

    def opening(self) -> list[bytes]:
        """The counts come with the last events."""
        empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None}
        usage = {"usage": {"input_tokens": 0, "output_tokens": 0}}
        return [_event("message_start", message=self._envelope | empty | usage)]

    def opened(self, block: Block) -> list[bytes]:
        empty = _content(block) | ({"signature": ""} if block.kind == "thinking" else {})
        return [_event("content_block_start", index=block.index, content_block=empty)]

    def grown(self, block: Block, piece: str) -> bytes:
        kind, name = _DELTAS[block.kind]
        return _event("content_block_delta", index=block.index, delta={"type": kind, name: piece})

    def closed(self, block: Block) -> list[bytes]:
        stop = _event("content_block_stop", index=block.index)
        if block.kind != "thinking":
            return [stop]
        signed = {"type": "signature_delta", "signature": _SIGNATURE}
        return [_event("content_block_delta", index=block.index, delta=signed), stop]

    def ending(self) -> list[bytes]:
        last = _event("message_delta", delta=self._stop(), usage=self._usage())
        return [last, _event("message_stop")]

    def failure(self, error: Exception) -> list[bytes]:
        return [event(describe(error)[1], "error")]

    def _stop(self) -> Json:
        sequence = self.last.stop_reason or None
        reason = "stop_sequence" if sequence else _REASONS[self.last.finish_reason]
        return {"stop_reason": reason, "stop_sequence": sequence}

    def _usage(self) -> Json:
        usage = self.last.usage
        return {
            "input_tokens": usage.prompt_tokens - usage.cached_tokens,
            "cache_read_input_tokens": usage.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.completion_tokens,
        }


def _event(kind: str, **fields: Any) -> bytes:
    return event({"type": kind} | fields, kind)


def _content(block: Block) -> Json:
    if block.kind == "text":
        return {"type": "text", "text": block.text}
    if block.kind == "thinking":
        return {"type": "thinking", "thinking": block.text, "signature": _SIGNATURE}
    arguments = from_json(block.text or "{}", allow_partial=True)  # the limit may have cut it
    return {"type": "tool_use", "id": block.id, "name": block.name, "input": arguments}
