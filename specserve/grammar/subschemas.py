"""Finds the schemas inside a JSON Schema."""

from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

Schema = dict[str, Any]
_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")
_ONE_OR_A_LIST = (
    *("allOf", "anyOf", "oneOf", "items", "prefixItems"),
    *("additionalItems", "additionalProperties"),
)
ANNOTATIONS = frozenset({"title", "description", "default", "examples", "$comment"})


def listed(node: Schema, *keywords: str) -> list[Any]:
    values = (node[keyword] for keyword in keywords if keyword in node)
    return [item for value in values for item in (value if isinstance(value, list) else [value])]


def named(node: Schema, keyword: str) -> Schema:
    value = node.get(keyword)
    return value if isinstance(value, dict) else {}


def flatten(start: Any) -> list[Any]:
    """A JSON value and all those inside it, whether schemas or not."""
    values = [start]
    for value in values:  # which grows
        if isinstance(value, list | dict):
            values += value.values() if isinstance(value, dict) else value
    return values


def children(root: Schema, node: Schema) -> list[Schema]:
    """A property called "format", or a constant, is never taken for a schema."""
    found = [referent(root, node), *listed(node, *_ONE_OR_A_LIST)]
    found += [inner for keyword in _BY_NAME for inner in named(node, keyword).values()]
    return [child for child in found if isinstance(child, dict)]


def walk(root: Schema) -> Iterator[Schema]:
    """Each schema once, the root first."""
    waiting, seen = [root], set()
    while waiting:
        if id(node := waiting.pop()) not in seen:
            seen.add(id(node))
            yield node
            waiting += children(root, node)


def referent(root: Schema, node: Schema) -> Any:
    """What its $ref points at, if that is a JSON pointer. Otherwise True, which allows anything."""
    reference, found = node.get("$ref"), root
    if not isinstance(reference, str) or not (reference == "#" or reference.startswith("#/")):
        return True
    try:
        for step in unquote(reference).split("/")[1:]:
            name: Any = step.replace("~1", "/").replace("~0", "~")
            found = found[int(name) if isinstance(found, list) else name]
    except (LookupError, TypeError, ValueError):
        return True  # llguidance will name the reference
    return found
