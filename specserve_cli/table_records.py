"""Finds the records in a table whose header has a `prompt` column, as spreadsheets save it."""

import csv
import io
import re
from collections.abc import Collection
from typing import Any

from specserve import limits
from specserve.errors import InvalidRequest, require
from specserve_cli.json_records import Records, parse

_TEXT_COLUMNS = frozenset({"prompt", "model", "category", "regex", "rule", "cache_salt"})
_HEADER_WITHIN = 10  # lines: a title may stand above it


def read(text: str, suffix: str, columns: Collection[str]) -> Records | None:
    """None if the file is not a table."""
    is_table, lines = suffix in (".csv", ".tsv"), text.split("\n", _HEADER_WITHIN)[:_HEADER_WITHIN]
    for skipped, line in enumerate(lines):
        for delimiter in ",;\t|":
            names = [*map(_name, line.split(delimiter))]
            is_header = "prompt" in names and (len(names) > 1 or not re.search("[,;\t|]", line))
            if is_header and (is_table or _is_plainly_a_header(names, columns, lines[:skipped])):
                for name in filter(None, names):
                    require(name in columns, f"the column {name} is not an option; remove it")
                    require(names.count(name) == 1, f"the column {name} is there twice")
                return _rows(
                    text.split("\n", skipped + 1)[skipped + 1 :], names, delimiter, skipped + 1
                )
    require(not is_table, "a table needs a header with a column named prompt")
    return None


def _is_plainly_a_header(names: list[str], columns: Collection[str], above: list[str]) -> bool:
    """In a file that could be lines of text."""
    if "".join(above).strip():
        return len(names) > 1 and all(name in columns for name in names)
    require(len(names) > 1, "its first line may be a header; remove it, or name the file .csv")
    return True


def _name(cell: str) -> str:
    return re.sub(r"[\s-]+", "_", cell.strip().strip('"').strip().lower())


def _rows(body: list[str], names: list[str], delimiter: str, offset: int) -> Records:
    csv.field_size_limit(limits.MAX_REQUEST_BYTES)
    reader = csv.reader(
        io.StringIO("".join(body)), delimiter=delimiter, strict=True, skipinitialspace=True
    )
    records: Records = []
    line = offset + 1
    try:
        for cells in reader:
            if any(map(str.strip, cells[len(names) :])):
                reason = f"the row has more cells than the header; quote those with a {delimiter!r}"
                records.append((line, InvalidRequest(reason)))
            elif any(map(str.strip, cells)) and [*map(_name, cells)] != names:
                pairs = zip(names, map(str.strip, cells), strict=False)
                records.append((line, {n: _value(n, cell) for n, cell in pairs if n and cell}))
            line = offset + reader.line_num + 1
    except csv.Error as error:
        raise InvalidRequest(f"the quotes of the row at line {line} are broken: {error}") from None
    return records


def _value(name: str, cell: str) -> Any:
    """A cell that is not what its option needs is refused with the request, by name."""
    if name in _TEXT_COLUMNS or (name == "stop" and not cell.startswith('["')):
        return cell
    if name in ("id", "question_id"):
        return int(cell) if re.fullmatch(r"0|[1-9][0-9]{0,14}", cell) else cell
    try:
        return parse(cell.lower() if cell.lower() in ("true", "false") else cell)
    except (ValueError, RecursionError):
        return cell
