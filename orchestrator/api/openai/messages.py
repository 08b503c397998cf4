"""The messages of a chat, in each shape that OpenAI's reference allows for text."""

from typing import Annotated, Any, Literal

from pydantic import Field

from orchestrator.api.http.body import Body
from orchestrator.api.openai.tools import ToolCall
from specserve.errors import require


class Part(Body):
    type: Literal["text", "refusal"]
    text: str | None = None
    refusal: str | None = None

    def plain(self) -> str:
        text = self.text if self.type == "text" else self.refusal
        require(text is not None, f"messages have a {self.type} part with no {self.type}")
        return text or ""


Content = str | Annotated[list[Part | str], Field(fail_fast=True)]


def plain_text(content: Content, between: str = "\n") -> str:
    parts = content if isinstance(content, list) else [content]
    return between.join(part if isinstance(part, str) else part.plain() for part in parts)


class ChatMessage(Body):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Content | None = None
    name: str = ""
    refusal: str = ""
    reasoning_content: str = ""
    reasoning: str = ""  # vLLM's name for the same
    tool_calls: list[ToolCall] | None = Field(None, fail_fast=True)
    tool_call_id: str = ""

    def plain(self) -> dict[str, Any]:
        has_content = self.content is not None or self.role in ("assistant", "tool")
        require(has_content, f"messages have a {self.role} message with no content")
        return {
            "role": self.role,
            "content": plain_text(self.content or "") or self.refusal,
            "name": self.name,
            "reasoning_content": self.reasoning_content or self.reasoning,
            "tool_calls": [*map(vars, self.tool_calls or ())],
            "tool_call_id": self.tool_call_id,
        }
