"""The body of /v1/messages, as a GenerateRequest."""

from typing import Annotated, Any, Literal

from pydantic import Field

from orchestrator.api.anthropic.replies import MessageReply
from orchestrator.api.http.body import Body
from orchestrator.api.http.dialect import Generation, Reply
from orchestrator.api.http.tool_sets import ToolSet
from specserve import v1
from specserve.errors import require
from specserve.protocol import limits


class Text(Body):
    type: Literal["text"]
    text: str
    citations: Any = None


class Thinking(Body):
    type: Literal["thinking"]
    thinking: str
    signature: str = ""


class ToolUse(Body):
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any]
    caller: Any = None


_Texts = str | Annotated[list[Text], Field(fail_fast=True)]


def _joined(texts: _Texts) -> str:
    return texts if isinstance(texts, str) else "\n".join(block.text for block in texts)


class ToolResult(Body):
    type: Literal["tool_result"]
    tool_use_id: str
    content: _Texts = ""
    is_error: bool = False

    def plain(self) -> dict[str, Any]:
        content = "Error: " * self.is_error + _joined(self.content)
        return {"role": "tool", "tool_call_id": self.tool_use_id, "content": content}


_Block = Annotated[Text | Thinking | ToolUse | ToolResult, Field(discriminator="type")]


class Message(Body):
    role: Literal["user", "assistant", "system"]
    content: str | Annotated[list[_Block], Field(fail_fast=True)]

    def plain(self) -> list[dict[str, Any]]:
        """Each result of a tool is a turn of its own."""
        if isinstance(self.content, str):
            return [{"role": self.role, "content": self.content}]

        def of[B](kind: type[B]) -> list[B]:
            return [block for block in self.content if isinstance(block, kind)]

        results = [result.plain() for result in of(ToolResult)]
        turn = {
            "role": self.role,
            "content": _joined(of(Text)),
            "reasoning_content": "".join(block.thinking for block in of(Thinking)),
            "tool_calls": [{"id": u.id, "name": u.name, "arguments": u.input} for u in of(ToolUse)],
        }
        return results if results and len(results) == len(self.content) else [*results, turn]


class Tool(Body):
    type: Literal["custom"] = "custom"
    name: str
    description: str | None = None
    parameters: dict[str, Any] = Field(alias="input_schema")
    strict: bool | None = None
    eager_input_streaming: bool = True


class ToolChoice(Body):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False

    def options(self) -> dict[str, Any]:
        require(bool(self.name) == (self.type == "tool"), "tool_choice of type tool needs a name")
        return {
            "tool_choice": self.type if self.type in ("auto", "none") else "required",
            "allowed_tools": [self.name] if self.name else None,
            "parallel_tool_calls": not (self.disable_parallel_tool_use or self.name),
        }


class ThinkingSettings(Body):
    type: Literal["enabled", "adaptive", "disabled"] = "disabled"
    budget_tokens: int | None = None  # a hint, which no template reads
    display: str = ""


class Format(Body):
    type: Literal["json_schema"]
    content: dict[str, Any] = Field(alias="schema")


class OutputSettings(Body):
    format: Format | None = None
    effort: str = "medium"


class Messages(Generation):
    messages: list[Message] = Field(min_length=1, max_length=limits.MAX_MESSAGES, fail_fast=True)
    system: _Texts = ""
    stop_sequences: list[str] | None = None
    tools: ToolSet[Tool] | None = None
    tool_choice: ToolChoice = ToolChoice()
    thinking: ThinkingSettings = ThinkingSettings()
    output_config: OutputSettings = OutputSettings()
    context_management: Any = None  # it only lets a server shorten the history

    def options(self) -> dict[str, Any]:
        turns = [{"role": "system", "content": _joined(self.system)}] if self.system else []
        turns += [turn for message in self.messages for turn in message.plain()]
        wanted = self.output_config
        own = {
            "messages": turns,
            "continue_final_message": turns[-1]["role"] == "assistant",
            "stop": self.stop_sequences,
            "tools": self.tools and self.tools.messages,
            "reasoning_effort": "none" if self.thinking.type == "disabled" else wanted.effort,
            "json_schema": wanted.format and wanted.format.content,
        }
        return super().options() | own | self.tool_choice.options()

    def reply(self, first: v1.GenerateResponse) -> Reply:
        return MessageReply(first)
