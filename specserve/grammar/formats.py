"""JSON Schema's `format`, where llguidance's is missing or too wide."""

import re
from types import MappingProxyType

from specserve.grammar.subschemas import Schema, listed

_HEX = "[0-9a-fA-F]"
_FOURS = "(?:0[48]|[2468][048]|[13579][26])"
_YEAR = "(?:[1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_DAY = (
    f"(?:{_YEAR}-(?:(?:0[13-9]|1[0-2])-[0-9]{{2}}|02-(?:[01][0-9]|2[0-8]))"
    f"|(?:[0-9]{{2}}{_FOURS}|{_FOURS}00)-02-29)"
)
_CLOCK = "[0-9]{2}:[0-9]{2}:[0-5]"
# llguidance allows year 0, 29 February in any year, and second 60, which parsers refuse.
_PATTERNS = MappingProxyType(
    {"date": f"^{_DAY}", "date-time": f"^{_DAY}[tT]{_CLOCK}", "time": f"^{_CLOCK}"}
    | {"json-pointer": "^(?:/(?:[^/~]|~[01])*)*$"}
)
_ENFORCED = frozenset(
    {"date", "date-time", "time", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"}
    | {"regex", "uri-template", "relative-json-pointer"}  # standard too, and so refused by name
)
_NARROWER = MappingProxyType(
    {"idn-email": "email", "idn-hostname": "hostname", "ipvanyaddress": "ipv4", "guid": "uuid"}
    | dict.fromkeys(["uri-reference", "iri", "iri-reference", "url"], "uri")
)


def translate_format(node: Schema) -> None:
    """A format that the standard lacks, such as pydantic's "path", is only a note."""
    if not isinstance(name := node.get("format"), str):
        return
    pattern = _PATTERNS.get(name)
    if version := re.fullmatch(r"uuid([1-8])", name):
        name, pattern = "uuid", f"^{_HEX}{{8}}-{_HEX}{{4}}-{version[1]}{_HEX}{{3}}-[89abAB]"
    node["format"] = _NARROWER.get(name, name)
    if node["format"] not in _ENFORCED:
        del node["format"]
    if pattern:
        node["allOf"] = [*listed(node, "allOf"), {"pattern": pattern}]
