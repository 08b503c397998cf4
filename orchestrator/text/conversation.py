"""Gives a request's messages and tools to the chat template, in the shapes that it expects."""

import hashlib
import json
from typing import Any

from tokenizers import Tokenizer

from orchestrator.fleet.served_model import ServedModel
from orchestrator.text.chat import Variables, read_variables
from orchestrator.text.tool_list import ToolList, read_object
from orchestrator.text.tools import are_shown, require_format
from specserve import v1
from specserve.errors import require
from specserve.grammar.calls.formats import FORMATS, CallFormat, usual_text

_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_END_OF_TEXT = "\ufdd2\ufdef"  # of a message that is to be continued
_Json = dict[str, Any]


def render(
    message: v1.GenerateRequest, model: ServedModel, given: ToolList
) -> tuple[Tokenizer, str]:
    """The prompt, and the tokenizer that must read it."""
    tools, has_marks = given.for_template if are_shown(given, message, model) else ([], False)
    variables = _effort(message.reasoning_effort) | read_variables(message.chat_template_kwargs)
    form, names = FORMATS.get(model.call_format), dict[str, str]()
    turns = [_turn(entry, form, names) for entry in message.messages]
    calls = [turn["tool_calls"] for turn in turns if "tool_calls" in turn]
    if calls:
        require_format(model)
    results = [turn for turn in turns if turn["role"] == "tool"]
    has_marks |= model.escaper.mark([turns, variables], [calls, results])
    tokenizer = model.escaper.reader(has_marks)
    if form and "tool_calls" not in model.chat.source:  # as SmolLM3's, it expects them in the text
        for turn in turns:
            _write_calls(turn, form)

    opens_turn = message.add_generation_prompt or not message.HasField("add_generation_prompt")
    if not message.continue_final_message:
        return tokenizer, model.chat.render(turns, variables, tools, opens_turn)
    reason = "set only one of continue_final_message and add_generation_prompt"
    require(not message.add_generation_prompt, reason)
    turns[-1]["content"] += _END_OF_TEXT
    text, found, _ = model.chat.render(turns, variables, tools, False).rpartition(_END_OF_TEXT)
    require(found, "continue_final_message: the chat template leaves out the last message's text")
    return tokenizer, text


def _effort(effort: str) -> Variables:
    if not effort:
        return {}
    require(effort in _EFFORTS, f"reasoning_effort must be one of {', '.join(_EFFORTS)}")
    level = _EFFORTS[min(max(_EFFORTS.index(effort), 2), 4)]  # templates know low, medium and high
    return {"enable_thinking": effort != "none", "reasoning_effort": level}


def _turn(message: v1.Message, form: CallFormat | None, names: dict[str, str]) -> _Json:
    """Templates ask whether a field is there. One that lacks a role may drop its message."""

    def known_as(call_id: str) -> str:
        if form and form.id_length and call_id:
            return hashlib.sha256(call_id.encode()).hexdigest()[: form.id_length]
        return call_id

    calls = []
    for call in message.tool_calls:
        arguments = read_object(call.arguments, "messages: the arguments of a call")
        function, names[call.id] = {"name": call.name, "arguments": arguments}, call.name
        calls.append({"type": "function", "id": known_as(call.id), "function": function})
    optional = {
        "name": message.name or (message.role == "tool" and names.get(message.tool_call_id)),
        "reasoning_content": message.reasoning_content,
        # gpt-oss's name for the same. Its template refuses a call that has both this and a text.
        "thinking": "" if calls and message.content else message.reasoning_content,
        "tool_calls": calls,
        "tool_call_id": known_as(message.tool_call_id),
    }
    role = "system" if message.role == "developer" else message.role
    return {"role": role, "content": message.content} | {k: v for k, v in optional.items() if v}


def _write_calls(turn: _Json, form: CallFormat) -> None:
    if turn["role"] == "tool":
        turn["content"] = form.result.format(turn["content"])
    if calls := turn.pop("tool_calls", None):
        texts = (
            f"{usual_text(form.before_name)}{call['name']}{usual_text(form.after_name)}"
            f"{json.dumps(call['arguments'], ensure_ascii=False)}{usual_text(form.after_arguments)}"
            for call in (call["function"] for call in calls)
        )
        opening = "\n" * bool(turn["content"]) + (form.openings or form.first_openings)[0]
        turn["content"] += opening + usual_text(form.between).join(texts) + usual_text(form.ending)
