"""Logs as JSON, a line each. They hold ids, counts and times: never prompts, outputs or keys."""

import json
import logging
import sys
from datetime import UTC, datetime


class JsonFormatter(logging.Formatter):
    def __init__(self, service: str) -> None:
        super().__init__()
        self._service = service

    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "service": self._service,
            "message": record.getMessage(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            entry["exception"] = self.formatException(record.exc_info)
        return json.dumps(entry)


def configure(service: str, level: str) -> None:
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(JsonFormatter(service))
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    for package in ("specserve", "orchestrator", "draft_service", "target_service"):
        logging.getLogger(package).setLevel(level.upper())


def fields(**values: object) -> dict[str, object]:
    """For `log.info(..., extra=fields(name=value))`."""
    return {"fields": values}


def request_id(session_id: str) -> str:
    """A session's id is the request's id, a dot, and a secret that must stay out of the logs."""
    public, dot, _ = session_id.partition(".")
    return public if dot else ""
