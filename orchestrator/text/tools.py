"""Checks a request's tools, and settles which calls its answer may have."""

from orchestrator.fleet.served_model import ServedModel
from orchestrator.text.tool_list import ToolList
from specserve import v1
from specserve.errors import InvalidRequest, require
from specserve.grammar.calls.formats import FORMATS

_CHOICES = ("auto", "none", "required")


def are_shown(tools: ToolList, message: v1.GenerateRequest, model: ServedModel) -> bool:
    choice = message.tool_choice or "auto"
    require(choice in _CHOICES, f"tool_choice must be one of {', '.join(_CHOICES)}")
    require(message.tools or choice != "required", "tool_choice needs tools")
    if unknown := sorted(set(message.allowed_tools).difference(tools.names)):
        raise InvalidRequest(
            f"tool_choice names {unknown[0][:130]!r}, which is not among the tools"
        )
    if not tools.names or choice == "none":
        return False
    require_format(model)
    return True


def require_format(model: ServedModel) -> None:
    reason = f"the chat template of {model.name} shows no known way to call them"
    require(model.call_format, f"tools are not supported for this model: {reason}")


def read_calls(message: v1.GenerateRequest, model: ServedModel, tools: ToolList) -> v1.Calls | None:
    if not are_shown(tools, message, model):
        return None
    for name in ("min_tokens", "ignore_eos"):
        require(not getattr(message, name), f"{name} cannot be combined with tools")
    # A call that opens as JSON does could not be told from an answer in JSON.
    is_either = message.constraint.ByteSize() and message.tool_choice != "required"
    reason = "this model cannot have both tools and a constraint on its answer"
    require(not is_either or FORMATS[model.call_format].openings, reason)
    is_parallel = message.parallel_tool_calls or not message.HasField("parallel_tool_calls")
    calls = v1.Calls(format=model.call_format, is_parallel=is_parallel)
    if allowed := set(message.allowed_tools):
        calls.tools.extend(tool for tool in tools.for_grammar.tools if tool.name in allowed)
    else:
        calls.MergeFrom(tools.for_grammar)
    return calls
