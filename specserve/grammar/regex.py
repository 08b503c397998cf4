r"""Rewrites a regular expression as people write it in the dialect of llguidance, which is Rust's.

JSON Schema takes \d and \w as ASCII, and Python as Unicode. Whichever checks the output must accept
it, so a class here matches only what both would: \d is 0 to 9, and \D is no digit of any script.
"""

import re
from types import MappingProxyType

from specserve.errors import require

# What every dialect includes, and what some dialect includes.
_CLASSES = MappingProxyType(
    {
        "d": ("0-9", r"\p{Nd}"),
        "w": ("0-9A-Za-z_", r"\p{L}\p{N}_"),
        "s": (r" \t\n\r\f\v", r"\s\x1c-\x1f\uFEFF"),
    }
)
_ESCAPE = r"\\(?:[pPxu]\{[^{}]{0,64}\}|x[0-9A-Fa-f]{2}|u[0-9A-Fa-f]{4}|.)"
_PARTS = re.compile(
    rf"{_ESCAPE}|\[\^\](?![^\[\]]*\])|\[\^?\]?(?:\[:\^?[a-z]+:\]|\\.|[^\]\\])*+\]?|\{{\d*+,?\d*+\}}|.",
    re.DOTALL,
)
_MEMBER = rf"({_ESCAPE}|\[:\^?[a-z]+:\]|.)"
_RANGES = re.compile(f"{_MEMBER}(?:-{_MEMBER})?", re.DOTALL)
_RESPELT = MappingProxyType(
    {r"\Z": r"\z", "[^]": "(?s:.)", "{": r"\{", "{}": r"\{\}", "{,}": "*", r"\0": r"\x00"}
)


def translate_regex(pattern: str) -> str:
    parts, depth = _PARTS.findall(pattern), 0
    for part in parts:  # it is about to be put inside a group of ours
        depth += (part == "(") - (part == ")")
        require(depth >= 0, "constraint: a regular expression closes a group that it never opened")
    require(parts[-1:] != ["\\"], "constraint: a regular expression ends with a lone backslash")
    return "".join(map(_part, parts))


def _part(part: str) -> str:
    if part in _RESPELT:
        return _RESPELT[part]
    if part.startswith("{,"):
        return "{0" + part[1:]
    if part.startswith("[") and part.endswith("]"):
        is_negated = part.startswith("[^")
        return _set(part[1 + is_negated : -1], is_negated)
    return _escape(part, is_negated=False) if part.startswith("\\") else part


def _set(body: str, is_negated: bool) -> str:
    def member(text: str) -> str:
        if text in ("[", "]", "&", "~", "-"):  # Rust nests and combines sets with these
            return "\\" + text
        return _escape(text.replace(r"\b", r"\x08"), is_negated) if text[0] == "\\" else text

    ranges, written = _RANGES.findall(body), ""
    for low, high in ranges:
        dash = r"\-" if _is_class(low) or _is_class(high) else "-"
        written += member(low) + (dash + member(high) if high else "")
    if any({(rf"\{name}", ""), (rf"\{name.upper()}", "")} <= set(ranges) for name in _CLASSES):
        written = r"\s\S"  # a class and its opposite are the usual way to say "anything"
    return f"[{'^' * is_negated}{written}]"


def _is_class(member: str) -> bool:
    return member.startswith("\\") and member[1:].lower() in _CLASSES


def _escape(escape: str, is_negated: bool) -> str:
    letter = escape[1:]
    if _is_class(escape):
        members = _CLASSES[letter.lower()][letter.isupper() != is_negated]
        return f"[{'^' * letter.isupper()}{members}]"
    if len(letter) == 1 and not (letter.isascii() and letter.isalnum()):
        return rf"\x{{{ord(letter):x}}}"  # to Rust, \< is a word's edge, and \é an error
    return _RESPELT.get(escape, escape)
