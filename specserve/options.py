"""Builds a GenerateRequest from plain Python values."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, TypedDict, Unpack

from specserve import v1
from specserve.errors import InvalidRequest, require

_ENCODER = json.JSONEncoder(ensure_ascii=False)  # `dumps` would make one for each tool


class Options(TypedDict, total=False):
    """The fields of GenerateRequest, Sampling and Constraint, side by side. None means unset."""

    model: str | None
    messages: Sequence[Mapping[str, Any]] | None
    tools: Sequence[Mapping[str, Any] | v1.Tool] | None
    tool_choice: str | None
    allowed_tools: Sequence[str] | None
    parallel_tool_calls: bool | None
    reasoning_effort: str | None
    add_generation_prompt: bool | None
    continue_final_message: bool | None
    add_special_tokens: bool | None
    truncate_prompt_tokens: int | None
    suffix: str | None
    prediction: str | None
    echo: bool | None
    prompt_logprobs: int | None
    skip_special_tokens: bool | None
    include_stop_str_in_output: bool | None
    priority: int | None
    cache_prompt: bool | None
    request_id: str | None
    traceparent: str | None
    chat_template_kwargs: str | Mapping[str, Any] | None
    token_ids: Sequence[int] | None
    max_tokens: int | None
    min_tokens: int | None
    stop: str | Sequence[str] | None
    stop_token_ids: Sequence[int] | None
    ignore_eos: bool | None
    logprobs: int | None
    rule: str | None
    gamma: int | None
    trace: bool | None
    cache_salt: str | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    seed: int | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    logit_bias: Mapping[int, float] | None
    json_schema: str | Mapping[str, Any] | None
    regex: str | None
    choices: Sequence[str] | None
    grammar: str | None


def build_request(prompt: str | None = None, **options: Unpack[Options]) -> v1.GenerateRequest:
    request = v1.GenerateRequest()
    for name, value in {"prompt": prompt, **options}.items():
        require(name == "prompt" or name in Options.__annotations__, f"{name} is not an option")
        if value is not None and (name, value) != ("seed", -1):  # as in llama.cpp and vLLM
            try:
                _set(request, name, value)
            except (TypeError, ValueError, AttributeError, RecursionError) as error:
                raise InvalidRequest(f"{name} is not valid: {str(error)[:200]}") from None
    return request


class SharedTools(list[v1.Tool]):
    """For many requests. Merging their bytes is 30 times faster than setting them one by one."""

    def __init__(self, tools: Sequence[Mapping[str, Any]]) -> None:
        request = build_request(tools=tools)
        super().__init__(request.tools)
        self.serialised = request.SerializeToString()


def unnested(given: Any) -> Any:
    """OpenAI's chat puts the fields of a tool or a call under `function`."""
    if isinstance(given, Mapping) and isinstance(inner := given.get("function"), Mapping):
        return {name: value for name, value in {**given, **inner}.items() if name != "function"}
    return given


def _flat(given: Any, json_field: str) -> Any:
    """A tool or a call, whose JSON may be a Python value."""
    if not isinstance(given, Mapping):
        return given
    fields = {k: v for k, v in unnested(given).items() if (k, v) != ("type", "function")}
    if not isinstance(value := fields.get(json_field), str | None):
        fields[json_field] = _ENCODER.encode(value)
    return fields


def _message(given: Any) -> Any:
    if isinstance(given, Mapping) and (calls := given.get("tool_calls")):
        return {**given, "tool_calls": [_flat(call, "arguments") for call in calls]}
    return given


def _set(request: v1.GenerateRequest, name: str, value: Any) -> None:
    if isinstance(value, SharedTools):
        request.MergeFromString(value.serialised)
        return
    if name == "stop" and isinstance(value, str):
        value = [value]
    elif name in ("json_schema", "chat_template_kwargs") and not isinstance(value, str):
        value = json.dumps(value)
    elif name == "tools":
        value = [_flat(tool, "parameters") for tool in value]
    elif name == "messages":
        value = [*map(_message, value)]
    elif name == "choices":
        value = {"values": value}
    elif name == "seed" and -(2**63) <= value < 0:  # OpenAI's seeds are signed
        value += 2**64

    if name in v1.Sampling.DESCRIPTOR.fields_by_name:
        request.sampling.MergeFrom(v1.Sampling(**{name: value}))
    elif name in v1.Constraint.DESCRIPTOR.fields_by_name:
        require(
            not request.HasField("constraint"),
            "set only one of json_schema, regex, choices and grammar",
        )
        request.constraint.MergeFrom(v1.Constraint(**{name: value}))
    else:
        request.MergeFrom(v1.GenerateRequest(**{name: value}))
