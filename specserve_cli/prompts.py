"""Reads a file of prompts: lines of text, JSON in any layout, or a table."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from specserve.errors import InvalidRequest, require
from specserve.options import Options
from specserve_cli import batch_records, json_records, table_records

_LABELS = ("id", "custom_id", "question_id", "category", "columns")
_OPTIONS = frozenset({"prompt", *Options.__annotations__})


@dataclass(frozen=True, eq=False)
class Prompt:
    line: int
    options: dict[str, Any] = field(default_factory=dict)  # for the client
    labels: dict[str, Any] = field(default_factory=dict)  # repeated in the results
    error: str = ""
    is_raw: bool = False

    def request(self, defaults: dict[str, Any], as_chat: bool) -> dict[str, Any]:
        require(not self.error, self.error)
        options = defaults | self.options
        if as_chat and not self.is_raw and options.get("prompt"):
            require("messages" not in options, "set only one of prompt and messages")
            options["messages"] = [{"role": "user", "content": options.pop("prompt")}]
        return options


def read_prompts(file: Path) -> list[Prompt]:
    """A record that cannot be read becomes a prompt with an error. Blank lines are skipped."""
    text, suffix = file.read_text("utf-8-sig", "surrogateescape"), file.suffix.lower()
    try:
        require("\0" not in text[:1000], "it is not UTF-8 text; save the file as UTF-8")
        records = json_records.read(text, suffix)
        if records is None:
            records = table_records.read(text, suffix, known=_OPTIONS.union(_LABELS))
    except InvalidRequest as error:
        raise InvalidRequest(f"{file}: {error}") from None
    if records is None:
        lines = enumerate(map(str.strip, text.split("\n")), 1)
        records = [(number, line) for number, line in lines if line]
    require(records, f"{file} has no prompts")
    return [_prompt(line, record) for line, record in records]


def _prompt(line: int, record: Any) -> Prompt:
    if isinstance(record, InvalidRequest):
        return Prompt(line, error=str(record))
    record = {"prompt": record} if isinstance(record, str) else record
    if not isinstance(record, dict):
        return Prompt(line, error="the record must be a JSON object or string")
    labels = {name: record[name] for name in _LABELS if name in record}
    given = {k: v for k, v in record.items() if v is not None and k not in _LABELS}
    try:
        if batch_records.is_batch_request(given):
            return Prompt(line, batch_records.options(given), labels, is_raw=True)
        return Prompt(line, _options(given), labels)
    except InvalidRequest as error:
        return Prompt(line, labels=labels, error=str(error))


def _options(record: dict[str, Any]) -> dict[str, Any]:
    if "turns" in record:  # Spec-Bench: the first turn, without the reference answer
        turns = record["turns"]
        require(isinstance(turns, list) and turns, "turns must be a list of texts")
        require("prompt" not in record, "set only one of prompt and turns")
        record = {name: record[name] for name in record.keys() & _OPTIONS} | {"prompt": turns[0]}
    for name in record.keys() - _OPTIONS:
        raise InvalidRequest(f"{name} is not an option")
    text = str(record.get("prompt"))
    is_text = not any("\udc80" <= character <= "\udcff" for character in text)
    require(is_text, "the line is not UTF-8 text; save the file as UTF-8")
    return record
