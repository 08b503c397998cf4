"""The body of /v1/responses, as a GenerateRequest."""

from typing import Annotated, Any, Literal

from pydantic import Discriminator, Field, Tag

from orchestrator.api.http.body import Body
from orchestrator.api.http.dialect import Generation, Reply, first_of
from orchestrator.api.http.tool_sets import ToolSet
from orchestrator.api.openai.requests import NamedSchema
from orchestrator.api.openai.tools import Tool, ToolChoice, tool_options
from orchestrator.api.responses.replies import ResponseReply
from specserve import v1
from specserve.errors import require
from specserve.protocol import limits


class Part(Body):
    type: Literal["input_text", "output_text", "reasoning_text", "summary_text", "refusal"]
    text: str = ""
    refusal: str = ""
    logprobs: Any = None


_Content = str | Annotated[list[Part], Field(fail_fast=True)]


def _text(content: _Content) -> str:
    return content if isinstance(content, str) else "\n".join(p.text or p.refusal for p in content)


class _Item(Body):
    id: str = ""
    status: str = ""


class Message(_Item):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: _Content
    phase: str = ""

    def plain(self) -> dict[str, Any]:
        return {"role": self.role, "content": _text(self.content)}


class Reasoning(_Item):
    type: Literal["reasoning"]
    summary: _Content = ""
    content: _Content = ""
    encrypted_content: str = ""

    def plain(self) -> dict[str, Any]:
        return {"role": "assistant", "reasoning_content": _text(self.content or self.summary)}


class Call(_Item):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str

    def plain(self) -> dict[str, Any]:
        call = {"id": self.call_id, "name": self.name, "arguments": self.arguments}
        return {"role": "assistant", "tool_calls": [call]}


class CallOutput(_Item):
    type: Literal["function_call_output"]
    call_id: str
    output: _Content

    def plain(self) -> dict[str, Any]:
        return {"role": "tool", "tool_call_id": self.call_id, "content": _text(self.output)}


Item = Annotated[
    Annotated[Message, Tag("message")]
    | Annotated[Reasoning, Tag("reasoning")]
    | Annotated[Call, Tag("function_call")]
    | Annotated[CallOutput, Tag("function_call_output")],
    Discriminator(
        lambda item: str(item.get("type") or "message") if isinstance(item, dict) else None,
        custom_error_type="kind",
        custom_error_message="its type must be message, reasoning, function_call or "
        "function_call_output",
    ),
]


class Format(NamedSchema):
    type: Literal["text", "json_object", "json_schema"] = "text"


class Text(Body):
    format: Format = Format()


class Effort(Body):
    effort: str | None = None
    summary: str | None = None


class ResponseBody(Generation):
    input: str | Annotated[list[Item], Field(max_length=limits.MAX_MESSAGES, fail_fast=True)]
    instructions: str | None = None
    max_output_tokens: int | None = None
    tools: ToolSet[Tool] | None = None
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    text: Text = Text()
    reasoning: Effort = Effort()
    # The thinking always comes, in the clear.
    include: list[Literal["reasoning.encrypted_content"]] | None = None
    truncation: Literal["disabled"] = "disabled"
    background: Literal[False] = False
    top_logprobs: Literal[0] = 0
    stream_options: Body | None = None
    previous_response_id: str = ""
    conversation: Any = None

    def options(self) -> dict[str, Any]:
        for name in ("previous_response_id", "conversation"):
            reason = "nothing is stored here, so send the whole conversation as input"
            require(not getattr(self, name), f"{name} is not supported: {reason}")
        form = self.text.format
        options = {"messages": self._messages(), "reasoning_effort": self.reasoning.effort}
        schema = {"json_schema": None if form.type == "text" else form.constraint()}
        return super().options() | options | schema | tool_options(self.tools, self.tool_choice)

    def token_limit(self) -> int | None:
        limit: int | None = first_of(self.max_output_tokens, self.max_tokens)
        return limit

    def reply(self, first: v1.GenerateResponse) -> Reply:
        names = {"instructions", "max_output_tokens", "temperature", "top_p", "text", "reasoning"}
        names |= {"tool_choice", "parallel_tool_calls", "truncation"}
        settings = self.model_dump(include=names, by_alias=True)
        if self.text.format.type != "json_schema":
            settings["text"] = {"format": {"type": self.text.format.type}}
        return ResponseReply(first, settings, self.tools.as_json if self.tools else b"[]")

    def _messages(self) -> list[dict[str, Any]]:
        """An assistant's thinking, text and calls are items of their own, but one turn."""
        items = (
            [Message(role="user", content=self.input)]
            if isinstance(self.input, str)
            else self.input
        )
        turns: list[dict[str, Any]] = []
        for turn in (item.plain() for item in items):
            last = turns[-1] if turns else {}
            is_repeat = last.keys() & turn.keys() & {"content", "reasoning_content"}
            if turn["role"] == last.get("role") == "assistant" and not is_repeat:
                last.setdefault("tool_calls", []).extend(turn.pop("tool_calls", ()))
                last |= turn
            else:
                turns.append(turn)
        return [{"role": "system", "content": self.instructions}] * bool(self.instructions) + turns
