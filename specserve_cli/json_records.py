"""Finds the records in JSON Lines, in an array, or in indented objects one after another."""

import json
import re
from typing import Any

from specserve.errors import InvalidRequest, require

Records = list[tuple[int, Any]]  # each with its first line; one that cannot be read is its error
_STARTS_AS_JSON = re.compile(r'\s*(\[\s*)?\{\s*"|\s*\[\s*"')
_SPANS_LINES = re.compile(r"\s*(\[\s*\{|[\[{])[ \t]*\n")
_BETWEEN = re.compile(r"[\s,]*")


def read(text: str, suffix: str) -> Records | None:
    """None if the file is not JSON."""
    if suffix not in (".json", ".jsonl", ".ndjson") and not _STARTS_AS_JSON.match(text):
        return None
    try:
        records = _values(text, 0, len(text))
        if len(records) == 1 and isinstance(records[0][1], list):
            return _values(text, text.index("[") + 1, text.rindex("]"))
        return records
    except (ValueError, RecursionError) as error:
        require(not _SPANS_LINES.match(text), f"it is not valid JSON: {error}")
    lines = enumerate(text.split("\n"), 1)
    return [(number, _line(line)) for number, line in lines if line.strip()]


def parse(text: str) -> Any:
    return json.loads(text, parse_float=_number)


def _values(text: str, start: int, end: int) -> Records:
    decoder, records, line, counted = json.JSONDecoder(parse_float=_number), [], 1, 0
    while (gap := _BETWEEN.match(text, start)) and (start := gap.end()) < end:
        line, counted = line + text.count("\n", counted, start), start
        value, start = decoder.raw_decode(text, start)
        records.append((line, value))
    return records


def _line(line: str) -> Any:
    try:
        return parse(line)
    except (ValueError, RecursionError) as error:
        return InvalidRequest(f"the line is not JSON: {getattr(error, 'msg', error)}")


def _number(text: str) -> float:
    """Tables with gaps save 30 as 30.0."""
    value = float(text)
    return int(value) if value.is_integer() and abs(value) <= 2**53 else value
