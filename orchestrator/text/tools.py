"""Checks a request's tools, and settles which calls its answer may have."""

import re

from orchestrator.fleet.served_model import ServedModel
from specserve import v1
from specserve.errors import InvalidRequest, require
from specserve.grammar.calls.formats import FORMATS, TOOL_NAME

_CHOICES = ("auto", "none", "required")


def shown_tools(message: v1.GenerateRequest, model: ServedModel) -> list[v1.Tool]:
    choice = message.tool_choice or "auto"
    require(choice in _CHOICES, f"tool_choice must be one of {', '.join(_CHOICES)}")
    require(message.tools or choice != "required", "tool_choice needs tools")
    names = [tool.name for tool in message.tools]
    for name in names:
        reason = 'must have 1 to 128 ASCII letters, digits, or any of "_-.:"'
        require(re.fullmatch(TOOL_NAME, name), f"tools: the name {name[:130]!r} {reason}")
    require(len(set(names)) == len(names), "tools must have different names")
    if unknown := sorted(set(message.allowed_tools).difference(names)):
        raise InvalidRequest(
            f"tool_choice names {unknown[0][:130]!r}, which is not among the tools"
        )
    if not names or choice == "none":
        return []
    require_format(model)
    return list(message.tools)


def require_format(model: ServedModel) -> None:
    reason = f"the chat template of {model.name} shows no known way to call them"
    require(model.call_format, f"tools are not supported for this model: {reason}")


def read_calls(message: v1.GenerateRequest, model: ServedModel) -> v1.Calls | None:
    if not (tools := shown_tools(message, model)):
        return None
    for name in ("min_tokens", "ignore_eos"):
        require(not getattr(message, name), f"{name} cannot be combined with tools")
    # A call that opens as JSON does could not be told from an answer in JSON.
    is_either = message.constraint.ByteSize() and message.tool_choice != "required"
    reason = "this model cannot have both tools and a constraint on its answer"
    require(not is_either or FORMATS[model.call_format].openings, reason)
    bare = model.grammars.bare_tools(tuple(tool.SerializeToString() for tool in tools))
    allowed = set(message.allowed_tools)
    return v1.Calls(
        format=model.call_format,
        tools=[tool for tool in bare if tool.name in allowed or not allowed],
        is_parallel=message.parallel_tool_calls or not message.HasField("parallel_tool_calls"),
    )
