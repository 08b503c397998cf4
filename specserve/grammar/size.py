"""Refuses a schema on which llguidance's recursion would overflow the stack and end the process."""

from collections import defaultdict

from specserve.errors import require
from specserve.grammar.subschemas import Schema, children, flatten, listed, referent, walk
from specserve.protocol import limits


def check_size(root: Schema) -> None:
    nodes = list(walk(root))
    objects = [value for value in flatten(root) if isinstance(value, dict)]
    keys = {key for found in objects for key in found}
    keys.update(str(name) for node in nodes for name in listed(node, "required"))
    limit = limits.MAX_SCHEMA_KEYS
    require(len(keys) <= limit, f"constraint.json_schema has over {limit} different keys")

    # Where only llguidance can follow the references, any object might be on one path.
    is_opaque = any("$ref" in node and referent(root, node) is True for node in nodes)
    is_opaque |= any(isinstance(n.get("$id", n.get("id")), str) for n in nodes[1:])
    depth, limit = len(objects) if is_opaque else _depth(root, nodes), limits.MAX_SCHEMA_DEPTH
    require(depth <= limit, f"constraint.json_schema may lead over {limit} schemas deep")


def _depth(root: Schema, nodes: list[Schema]) -> int:
    """The longest path. Schemas that lead into a cycle are taken to lie all on one."""
    unmeasured = {id(node): {id(child) for child in children(root, node)} for node in nodes}
    parents = defaultdict(list)
    for node, inner in unmeasured.items():
        for child in inner:
            parents[child].append(node)
    measured = [(node, 1) for node, inner in unmeasured.items() if not inner]
    for node, height in measured:  # which grows, in order of height
        for parent in parents[node]:
            unmeasured[parent].remove(node)
            if not unmeasured[parent]:
                measured.append((parent, height + 1))
    return len(nodes) - len(measured) + max((height for _, height in measured), default=0)
