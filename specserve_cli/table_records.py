"""Finds the records in a table whose header has a `prompt` column, as spreadsheets save it."""

import csv
import difflib
import re
from collections.abc import Collection
from typing import Any

from specserve.errors import InvalidRequest, require
from specserve.protocol import limits
from specserve_cli.json_records import Records, parse

_TEXT_COLUMNS = frozenset({"prompt", "model", "category", "regex", "rule", "cache_salt"})
_HEADER_WITHIN = 10  # lines: a title may stand above it


def read(text: str, suffix: str, known: Collection[str]) -> Records | None:
    """None if the file is not a table. Columns that are not `known` are kept as "columns"."""
    is_table, lines = suffix in (".csv", ".tsv"), text.split("\n")
    for above, line in enumerate(lines[:_HEADER_WITHIN]):
        delimiter = max(",;\t|", key=line.count)
        names = [*map(_name, line.split(delimiter))]
        if "prompt" not in names:
            continue
        if not is_table and not (len(names) > 1 and all(name in known for name in names)):
            is_prose = any(name.count("_") > 1 and name not in known for name in names)
            is_first = not is_prose and not "".join(lines[:above]).strip()
            require(
                not is_first, "its first line may be a header; remove it, or name the file .csv"
            )
            continue
        _check_header(names, known)
        return _rows(lines[above + 1 :], above + 1, names, delimiter, known)
    require(not is_table, "a table needs a header with a column named prompt")
    return None


def _check_header(names: list[str], known: Collection[str]) -> None:
    for name in filter(None, names):
        require(names.count(name) == 1, f"the column {name} is there twice")
        for meant in difflib.get_close_matches(name, known, n=1, cutoff=0.85):
            require(name == meant, f"the column {name} is not an option; rename it, or use {meant}")


def _name(cell: str) -> str:
    return re.sub(r"[\s-]+", "_", cell.strip().strip('"').strip().lower())


def _rows(
    lines: list[str], offset: int, names: list[str], delimiter: str, known: Collection[str]
) -> Records:
    csv.field_size_limit(limits.MAX_REQUEST_BYTES)
    body = (f"{line}\n" for line in lines)
    reader = csv.reader(body, delimiter=delimiter, strict=True, skipinitialspace=True)
    records: Records = []
    line = offset + 1
    try:
        for cells in reader:
            if any(map(str.strip, cells[len(names) :])):
                reason = f"the row has more cells than the header; quote those with a {delimiter!r}"
                records.append((line, InvalidRequest(reason)))
            elif any(map(str.strip, cells)) and [*map(_name, cells)] != names:
                records.append((line, _record(names, cells, known)))
            line = offset + reader.line_num + 1
    except csv.Error as error:
        raise InvalidRequest(f"the quotes of the row at line {line} are broken: {error}") from None
    return records


def _record(names: list[str], cells: list[str], known: Collection[str]) -> dict[str, Any]:
    row = {n: cell.strip() for n, cell in zip(names, cells, strict=False) if n and cell.strip()}
    others = {name: cell for name, cell in row.items() if name not in known}
    record = {name: _value(name, cell) for name, cell in row.items() if name in known}
    return record | ({"columns": others} if others else {})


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
