"""How each family of models writes its calls. A chat template shows which family it is.

opening  call  (between  call)*  ending
call  =  before_name  NAME  after_name  ARGUMENTS  after_arguments
"""

from dataclasses import dataclass, replace
from types import MappingProxyType
from typing import NamedTuple

from specserve.grammar.calls.gemma_notation import GemmaNotation
from specserve.grammar.calls.json_notation import JsonNotation
from specserve.grammar.calls.notation import Notation
from specserve.grammar.calls.xml_notation import XmlNotation


class Pattern(NamedTuple):
    regex: str
    usual: str = ""


# A text may spell special tokens. A nested tuple is optional.
type Parts = tuple[str | Pattern | Parts, ...]
SPACE = Pattern(r"[ \n]{0,2}", "\n")
TOOL_NAME = "[A-Za-z0-9_.:-]{1,128}"
_CALL_ID = Pattern("[a-zA-Z0-9]{9}")


@dataclass(frozen=True)
class CallFormat:
    signs: tuple[str, ...]  # all of which its templates have
    openings: tuple[str, ...] = ()
    first_openings: tuple[str, ...] = ()  # that count only where the answer starts
    before_name: Parts = ()
    after_name: Parts = ()
    notation: Notation = JsonNotation()
    after_arguments: Parts = ()
    between: Parts = ()  # with none, an answer has one call at most
    ending: Parts = ()
    unsaid: tuple[str, ...] = ()  # markers around text that comes before a call
    result: str = "{}"  # around a tool's result, where the template adds nothing
    id_length: int | None = None  # if the template insists on one


_HERMES = CallFormat(
    signs=("<tool_call>", '"arguments'),
    openings=("<tool_call>",),
    before_name=(SPACE, '{"name": "'),
    after_name=('", "arguments": ',),
    after_arguments=("}", SPACE, "</tool_call>"),
    between=(SPACE, "<tool_call>"),
    result="<tool_response>\n{}\n</tool_response>",
)
_MISTRAL = CallFormat(
    signs=("[TOOL_CALLS]", "[ARGS]"),
    openings=("[TOOL_CALLS]",),
    after_name=(("[CALL_ID]", _CALL_ID), "[ARGS]"),
    between=("[TOOL_CALLS]",),
    id_length=9,
)
# The first that fits a template is its own.
FORMATS = MappingProxyType(
    {
        "qwen-xml": replace(
            _HERMES,
            signs=("<tool_call>", "<function=", "<parameter="),
            before_name=(SPACE, "<function="),
            after_name=(">\n",),
            notation=XmlNotation(),
            after_arguments=("\n</tool_call>",),
        ),
        "hermes": _HERMES,
        "mistral": _MISTRAL,
        "mistral-list": replace(
            _MISTRAL,
            signs=("[TOOL_CALLS]",),
            before_name=((" ",), ("[",), '{"name": "'),
            after_name=('", "arguments": ',),
            after_arguments=((', "id": "', _CALL_ID, '"'), "}"),
            between=(",",),
            ending=("]",),
        ),
        "llama3": CallFormat(
            signs=("<|start_header_id|>", '"parameters": '),
            first_openings=('{"name": "', '{"type": "function", "name": "'),
            after_name=('", "parameters": ',),
            after_arguments=("}",),
        ),
        "gemma4": CallFormat(
            signs=("<|tool_call>call:",),
            openings=("<|tool_call>",),
            before_name=("call:",),
            after_name=("{",),
            notation=GemmaNotation(),
            after_arguments=("<tool_call|>",),
            between=("<|tool_call>",),
        ),
        "harmony": CallFormat(
            signs=("<|channel|>commentary", "<|call|>"),
            openings=("<|channel|>commentary to=functions.", "<|channel|>analysis to=functions."),
            first_openings=("to=functions.",),
            after_name=(
                *(("<|channel|>commentary",), (" ",), ("<|constrain|>", (" ",)), ("json",)),
                "<|message|>",
            ),
            unsaid=(
                "<|channel|>commentary<|message|>",
                "<|channel|>final<|message|>",
                "<|end|><|start|>assistant",
            ),
        ),
    }
)


def usual_text(parts: Parts) -> str:
    texts = (part.usual if isinstance(part, Pattern) else part for part in parts)
    return "".join(text for text in texts if isinstance(text, str))


def markers(form: CallFormat) -> list[str]:
    """Its fixed texts."""
    parts: list[str | Pattern | Parts] = [form.openings, form.first_openings, form.unsaid]
    parts += [form.before_name, form.after_name, form.notation.markers]
    parts += [form.after_arguments, form.between, form.ending]
    for part in parts:  # which grows
        parts += () if isinstance(part, str | Pattern) else part
    return [part for part in parts if isinstance(part, str)]


def find_format(template: str) -> str:
    """Its name in FORMATS, or none."""
    source = template.replace('\\"', '"')
    fits = (name for name, form in FORMATS.items() if all(sign in source for sign in form.signs))
    return next(fits, "") if "tools" in source else ""
