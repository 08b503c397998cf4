"""OpenAI's `strict`: an object has only the keys that its schema names."""

import json
from typing import Any

from specserve.errors import require
from specserve.grammar.subschemas import Schema, listed, named, referent, walk
from specserve.protocol import limits

_IN_PLACE = ("allOf", "anyOf", "oneOf")
_VISITS_PER_SCHEMA, _MOST_NESTED_COPIES = 200, 32
_TOO_INTRICATE = "the schema combines too many parts to be made strict"


def close_objects(schema: Schema) -> Schema:
    """An object that names no key, or has its own additionalProperties, is left as it is."""
    text = json.dumps(schema)
    if len(text) > limits.MAX_CONSTRAINT_BYTES:  # it is about to be refused
        return schema
    nodes = list(walk(root := json.loads(text)))
    closer = _Closer(root, _VISITS_PER_SCHEMA * len(nodes))
    inner = {id(part) for node in nodes for part in listed(node, *_IN_PLACE)}
    closed = [(node, closer.close(node, {})) for node in nodes if id(node) not in inner]
    for node, replacement in closed:  # only now, since parts are copied from the open schemas
        node.clear()
        node.update(replacement)
    return dict(root)


class _Closer:
    """Schemas that apply to one object together must each allow the keys of the others."""

    def __init__(self, root: Schema, most_visits: int) -> None:
        self._root, self._visits_left = root, most_visits

    def close(self, node: Any, beside: Schema, path: tuple[int, ...] = ()) -> Any:
        if not isinstance(node, dict):
            return node
        closed, together = dict(node), beside | self._keys(node, "allOf")
        allowed, shared = together | self._keys(node, *_IN_PLACE), referent(self._root, node)
        self._visits_left -= len(allowed)
        is_new = isinstance(shared, dict) and id(shared) not in path
        if is_new and allowed.keys() != self._keys(shared, *_IN_PLACE).keys():  # it needs a copy
            own = {k: v for k, v in shared.items() if k not in ("$defs", "definitions", "$id")}
            closed["allOf"], path = [own, *listed(node, "allOf")], (*path, id(shared))
            del closed["$ref"]
            require(len(path) <= _MOST_NESTED_COPIES, _TOO_INTRICATE)
        for keyword in closed.keys() & _IN_PLACE:
            others = allowed if keyword == "allOf" else together  # branches share no keys
            closed[keyword] = [self.close(part, others, path) for part in listed(closed, keyword)]
        if node.keys() & {"properties", "patternProperties"} and "additionalProperties" not in node:
            closed["properties"] = allowed | named(node, "properties")
            closed["additionalProperties"] = False
        return closed

    def _keys(self, start: Schema, *through: str) -> Schema:
        """The keys that a schema names, and those that it refers to or lists, each allowed."""
        keys: Schema = {}
        nodes, seen = [start], set()
        for node in nodes:  # which grows
            if isinstance(node, dict) and id(node) not in seen:
                seen.add(id(node))
                names = [*named(node, "properties"), *map(str, listed(node, "required"))]
                keys |= dict.fromkeys(names, True)
                nodes += [referent(self._root, node), *listed(node, *through)]
                self._visits_left -= 1 + len(names)
        require(self._visits_left > 0, _TOO_INTRICATE)
        return keys
