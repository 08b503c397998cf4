"""Reads the schema of a tool's arguments."""

import json
import re

from specserve import v1
from specserve.errors import InvalidRequest, require
from specserve.grammar.dead_ends import remove_dead_ends
from specserve.grammar.schema import read_schema
from specserve.grammar.size import check_size
from specserve.grammar.strict import close_objects
from specserve.grammar.subschemas import ANNOTATIONS, Schema, listed, named, walk

_NOT_REGULAR = re.compile(r"\(\?<?[=!]|\\[1-9]")  # look-around and backreferences
_COMBINING = frozenset({"allOf", "anyOf", "oneOf", "$ref"})


def without_annotations(tool: v1.Tool) -> v1.Tool:
    """A tool is mostly descriptions, which a grammar has no use for."""
    for node in walk(root := _read(tool)):
        for keyword in node.keys() & ANNOTATIONS:
            del node[keyword]
    parameters = json.dumps(root, separators=(",", ":"))
    return v1.Tool(name=tool.name, parameters=parameters, strict=tool.strict)


def read_parameters(tool: v1.Tool) -> Schema:
    """Unless it is strict, no tool is refused for a pattern that cannot be enforced."""
    root = _read(tool)
    require(root.setdefault("type", "object") == "object", "parameters must describe an object")
    is_described = "properties" in root and not root.keys() & _COMBINING
    for node in walk(root):  # notations that are not JSON write only the keys that are described
        if node is root or "properties" in node:
            _describe_required(node)
    if is_described:
        root.setdefault("additionalProperties", False)  # a function fails on an invented argument
    for node in walk(root):
        if not tool.strict and _NOT_REGULAR.search(str(node.get("pattern"))):
            del node["pattern"]
    check_size(root)
    remove_dead_ends(root)
    return close_objects(root) if tool.strict else root


def _describe_required(node: Schema) -> None:
    described, others = named(node, "properties"), node.get("additionalProperties", {})
    keys = [
        key for key in listed(node, "required") if isinstance(key, str) and key not in described
    ]
    if keys and others is not False and not node.keys() & {*_COMBINING, "patternProperties"}:
        node["properties"] = described | dict.fromkeys(keys, {} if others is True else others)


def _read(tool: v1.Tool) -> Schema:
    try:
        return read_schema(tool.parameters or '{"properties": {}}')
    except InvalidRequest:
        raise InvalidRequest(f"tools: {tool.name}: parameters must be a JSON object") from None
