"""The messages of a chat, in each shape that OpenAI's reference allows for text."""

from typing import Annotated, Literal

from pydantic import Field

from orchestrator.api.http.body import Body
from specserve.errors import require


class Part(Body):
    type: Literal["text", "refusal"]
    text: str | None = None
    refusal: str | None = None

    def plain(self) -> str:
        text = self.text if self.type == "text" else self.refusal
        require(text is not None, f"messages have a {self.type} part with no {self.type}")
        return text or ""


class ChatMessage(Body):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | Annotated[list[Part | str], Field(fail_fast=True)] | None = None
    name: str = ""
    refusal: str = ""
    reasoning_content: str = ""
    reasoning: str = ""  # vLLM's name for the same

    def plain(self) -> dict[str, str]:
        has_content = self.content is not None or self.role == "assistant"
        require(has_content, f"messages have a {self.role} message with no content")
        parts = self.content if isinstance(self.content, list) else [self.content or ""]
        text = "\n".join(part if isinstance(part, str) else part.plain() for part in parts)
        return {
            "role": self.role,
            "content": text or self.refusal,
            "name": self.name,
            "reasoning_content": self.reasoning_content or self.reasoning,
        }
