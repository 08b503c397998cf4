"""Removes the ways through a schema that have no end, such as an object that requires itself.

llguidance would enter them, and the output could then only run on to the length limit.
"""

from collections import defaultdict
from typing import Any

from specserve.errors import require
from specserve.grammar.subschemas import Schema, listed, named, referent, walk


def remove_dead_ends(root: Schema) -> None:
    nodes = list(walk(root))
    finite = _finite(root, nodes)
    require(id(root) in finite, "constraint.json_schema allows no value, or only an endless one")
    for node in [node for node in nodes if id(node) not in finite]:
        kept: Schema = {key: node[key] for key in ("$defs", "definitions") if key in node}
        node.clear()
        node.update(kept, enum=[])


def _finite(root: Schema, nodes: list[Schema]) -> set[int]:
    """A schema is finite once each of its needs has a finite option."""
    unmet: dict[int, set[int]] = {}
    needed_by: defaultdict[int, list[tuple[int, int]]] = defaultdict(list)
    for node in nodes:
        unmet[id(node)] = set()
        for number, options in enumerate(_needs(root, node)):
            if all(option is False or isinstance(option, dict) for option in options):
                unmet[id(node)].add(number)
                for option in options:
                    needed_by[id(option)].append((id(node), number))
    finite = [node for node, needs in unmet.items() if not needs]
    for found in finite:  # which grows
        for user, number in needed_by[found]:
            if number in unmet[user]:
                unmet[user].remove(number)
                if not unmet[user]:
                    finite.append(user)
    return set(finite)


def _needs(root: Schema, node: Schema) -> list[list[Any]]:
    parts = [referent(root, node), *listed(node, "allOf")]
    kinds = listed(node, "type")
    if kinds == ["object"]:
        properties, others = named(node, "properties"), node.get("additionalProperties", True)
        others = True if "patternProperties" in node else others
        parts += [properties.get(str(name), others) for name in listed(node, "required")]
    if kinds == ["array"] and isinstance(count := node.get("minItems"), int) and count > 0:
        parts += listed(node, "prefixItems", "items")[:count]
    choices = [listed(node, keyword) for keyword in ("anyOf", "oneOf") if keyword in node]
    return [[part] for part in parts] + choices + [[]] * (node.get("enum") == [])
