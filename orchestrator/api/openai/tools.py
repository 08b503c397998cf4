"""Tools and the choice among them. Chat nests a function's fields, and Responses does not."""

from typing import Any, Literal

from pydantic import model_validator

from orchestrator.api.http.body import Body
from orchestrator.api.http.tool_sets import ToolSet
from specserve.options import unnested


class _Function(Body):
    type: Literal["function"] = "function"

    @model_validator(mode="before")
    @classmethod
    def _flatten(cls, data: Any) -> Any:
        return unnested(data)


class Tool(_Function):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class ToolCall(_Function):
    id: str | None = None
    index: int | None = None
    name: str
    arguments: str | dict[str, Any] | None = None


class NamedTool(_Function):
    name: str


class _Allowed(Body):
    mode: Literal["auto", "required"]
    tools: list[NamedTool]


class AllowedTools(Body):
    type: Literal["allowed_tools"]
    allowed_tools: _Allowed | None = None
    mode: Literal["auto", "required"] = "auto"
    tools: list[NamedTool] | None = None


ToolChoice = Literal["auto", "none", "required"] | NamedTool | AllowedTools


def tool_options(tools: ToolSet[Tool] | None, choice: ToolChoice) -> dict[str, Any]:
    options: dict[str, Any] = {"tools": tools and tools.messages, "tool_choice": choice}
    if isinstance(choice, NamedTool):
        options |= {"tool_choice": "required", "allowed_tools": [choice.name]}
        options["parallel_tool_calls"] = False
    elif isinstance(choice, AllowedTools):
        allowed = choice.allowed_tools or choice
        names = [tool.name for tool in allowed.tools or ()]
        options |= {"tool_choice": allowed.mode if names else "none", "allowed_tools": names}
    return options
