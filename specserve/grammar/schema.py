"""Rewrites a JSON Schema where llguidance would refuse it needlessly, or let through too much."""

import json
import math
import re
from types import MappingProxyType

from specserve.errors import InvalidRequest, require
from specserve.grammar.dead_ends import remove_dead_ends
from specserve.grammar.formats import translate_format
from specserve.grammar.regex import translate_regex
from specserve.grammar.size import check_size
from specserve.grammar.subschemas import ANNOTATIONS, Schema, flatten, listed, named, referent, walk

# Unbounded white space would let a model pad forever, and forbidding it would fight its habits.
_WHITESPACE = r"[ ]|\n[ \t]{0,40}"
_ASK_FOR_NOTHING = MappingProxyType(
    {"uniqueItems": False, "dependentRequired": {}, "dependencies": {}}
    | {"unevaluatedProperties": True, "unevaluatedItems": True}
)
_EXACT, _LARGEST = 2**53, 2**63 - 2048  # llguidance reads numbers as doubles, then as int64
_BOUNDS = (("minimum", 1), ("exclusiveMinimum", 1), ("maximum", -1), ("exclusiveMaximum", -1))
_ONLY_ESCAPED = re.compile(r"\x7f|\\(u00|x\{?)([01][0-9a-f]|7f)", re.IGNORECASE)


def read_schema(text: str) -> Schema:
    try:
        root = json.loads(text, parse_float=_number, parse_constant=_number)
    except (ValueError, RecursionError) as error:
        raise InvalidRequest(f"constraint.json_schema is not a JSON object: {error}") from None
    require(root is True or isinstance(root, dict), "constraint.json_schema is not a JSON object")
    return {} if root is True else dict(root)


def translate_schema(text: str, is_lenient: bool = False) -> Schema:
    """If lenient, a keyword that cannot be enforced is ignored."""
    root = read_schema(text)
    if "json-schema.org/draft" not in str(root.get("$schema")):
        root.pop("$schema", None)  # llguidance would try to fetch it
    for node in walk(root):
        _translate_names(root, node)
    for node in walk(root):
        _translate(node)
    remove_dead_ends(root)
    check_size(root)
    # With \u, a key could be spelt so that it passes for another, and escapes that one's schema.
    escapes = 'nrbtf\\"' + ("u" if _ONLY_ESCAPED.search(text) else "")
    options = {"whitespace_pattern": _WHITESPACE, "json_allowed_escapes": escapes}
    return root | {"x-guidance": options | {"lenient": is_lenient}}


def _number(text: str) -> float:
    value = float(text)
    if not math.isfinite(value):
        raise ValueError(f"{text} is not a finite number")
    return int(value) if value.is_integer() else value  # to JSON Schema, 2.0 is an integer


def _translate(node: Schema) -> None:
    for keyword, neutral in _ASK_FOR_NOTHING.items():
        if keyword in node and node[keyword] == neutral:
            del node[keyword]
    if isinstance(node.get("pattern"), str):
        node["pattern"] = translate_regex(node["pattern"])
    if patterns := named(node, "patternProperties"):
        node["patternProperties"] = {translate_regex(key): patterns[key] for key in patterns}
    translate_format(node)
    _keep_numbers_exact(node)

    least, required = node.get("minProperties"), listed(node, "required")
    has_free_keys = node.get("additionalProperties") is not False or "patternProperties" in node
    if isinstance(least, int) and has_free_keys:  # a grammar cannot keep them from repeating
        reason = "can be at most 1 more than the number of required keys"
        require(least <= len(required) + 1, f"constraint: minProperties {reason}")


def _translate_names(root: Schema, node: Schema) -> None:
    """llguidance lacks propertyNames, which zod and pydantic write for every map."""
    names = node.get("propertyNames")
    if isinstance(names, dict) and names.keys() - ANNOTATIONS == {"$ref"}:
        names = referent(root, names) if referent(root, names) is not True else names
    names = {} if names is True else names
    if not isinstance(names, dict) or names.get("type", "string") != "string":
        return
    keywords, values = (
        names.keys() - ANNOTATIONS - {"type"},
        node.get("additionalProperties", True),
    )
    is_map = not node.keys() & {"properties", "patternProperties"}
    if is_map and keywords in ({"enum"}, {"const"}):
        keys = [key for key in listed(names, "enum", "const") if isinstance(key, str)]
        node.update(properties=dict.fromkeys(keys, values), additionalProperties=False)
    elif is_map and keywords == {"pattern"}:
        node.update(patternProperties={str(names["pattern"]): values}, additionalProperties=False)
    elif keywords:
        return
    del node["propertyNames"]


def _keep_numbers_exact(node: Schema) -> None:
    for keyword, inward in _BOUNDS:
        if isinstance(bound := node.get(keyword), int) and abs(bound) >= _EXACT:
            require(bound * inward < _LARGEST, f"constraint: {keyword} is past 64 bits")
            bound = max(-_LARGEST, min(bound, _LARGEST))
            node[keyword] = int(float(bound) + inward * 2 * math.ulp(float(bound)))
    constants = flatten([node.get("const"), node.get("enum")])
    is_exact = not any(isinstance(value, int) and abs(value) > _EXACT for value in constants)
    require(is_exact, "constraint: an integer in const or enum is past 2^53")
