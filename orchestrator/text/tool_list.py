"""A request's tools, checked and read. Agents send the same ones each turn, so a few are kept."""

import functools
import re
from typing import Any

from pydantic import TypeAdapter, ValidationError

from orchestrator.text.chat import ConstantList, ConstantObject
from orchestrator.text.escaping import Escaper
from specserve import v1
from specserve.errors import InvalidRequest, require
from specserve.grammar.calls.formats import TOOL_NAME
from specserve.grammar.calls.parameters import without_annotations

LISTS_REMEMBERED, MOST_BYTES_REMEMBERED = 16, 2**19
_OBJECT = TypeAdapter(dict[str, Any])


def read_object(text: str, field: str) -> dict[str, Any]:
    try:
        return _OBJECT.validate_json(text or "{}")
    except ValidationError:
        raise InvalidRequest(f"{field} must be a JSON object") from None


class ToolList:
    """Requests share it, so nothing in it may be changed."""

    def __init__(self, escaper: Escaper, serialised: bytes) -> None:
        self._escaper, self._tools = escaper, v1.GenerateRequest.FromString(serialised).tools
        self.names, self.size = [tool.name for tool in self._tools], len(serialised)
        for name in self.names:
            reason = 'must have 1 to 128 ASCII letters, digits, or any of "_-.:"'
            require(re.fullmatch(TOOL_NAME, name), f"tools: the name {name[:130]!r} {reason}")
        require(len(set(self.names)) == len(self.names), "tools must have different names")

    @functools.cached_property
    def for_template(self) -> tuple[list[Any], bool]:
        """With whether any text in them had to be marked."""
        tools = ConstantList(map(_nested, self._tools))
        return tools, self._escaper.mark([], tools)

    @functools.cached_property
    def for_grammar(self) -> v1.Calls:
        return v1.Calls(tools=map(without_annotations, self._tools))


class ToolLists:
    def __init__(self, escaper: Escaper) -> None:
        self._read = functools.partial(ToolList, escaper)
        self._remembered = functools.lru_cache(LISTS_REMEMBERED)(self._read)

    def read(self, message: v1.GenerateRequest) -> ToolList:
        is_small = len(serialised := _serialise_tools(message)) <= MOST_BYTES_REMEMBERED
        return self._remembered(serialised) if is_small else self._read(serialised)


def _serialise_tools(message: v1.GenerateRequest) -> bytes:
    """As a request with nothing else, which is several times faster than tool by tool."""
    if not message.tools:
        return b""
    (own := v1.GenerateRequest()).CopyFrom(message)
    for field, _ in own.ListFields():
        if field.name != "tools":
            own.ClearField(field.name)
    return own.SerializeToString()


def _nested(tool: v1.Tool) -> dict[str, Any]:
    parameters = read_object(tool.parameters, f"tools: {tool.name}: parameters")
    function: dict[str, Any] = {"name": tool.name, "description": tool.description}
    function |= {"parameters": parameters or {"type": "object", "properties": {}}}
    return ConstantObject(type="function", function=function)
