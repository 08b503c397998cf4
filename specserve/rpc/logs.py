"""Logs, a line each. They hold ids, counts and times: never prompts, outputs or keys."""

import json
import logging
import re
import secrets
import sys
from datetime import UTC, datetime

# What someone who waits for the services wants to know, without a line for each request.
startup = logging.getLogger("specserve.startup")
_REQUEST_ID = re.compile("[!-~]{1,128}")  # safe in a header, and in a line of text
LEVELS = ("debug", "info", "startup", "warning", "error")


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


class TextFormatter(logging.Formatter):
    def __init__(self, service: str) -> None:
        super().__init__()
        self._service = service

    def formatMessage(self, record: logging.LogRecord) -> str:
        level = f"{record.levelname.lower()}: " if record.levelno > logging.INFO else ""
        details = "".join(f"  {k}={v}" for k, v in getattr(record, "fields", {}).items())
        start = f"{self.formatTime(record, '%H:%M:%S')} {self._service:<12}"
        return f"{start} {level}{record.message}{details}"


def configure(service: str, level: str, form: str) -> None:
    """`form` is json, text, or auto: text on a terminal."""
    handler = logging.StreamHandler(sys.stderr)
    is_text = form == "text" or (form == "auto" and sys.stderr.isatty())
    handler.setFormatter((TextFormatter if is_text else JsonFormatter)(service))
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    for package in ("specserve", "orchestrator", "draft_service", "target_service"):
        logging.getLogger(package).setLevel("WARNING" if level == "startup" else level.upper())
    if level == "startup":
        startup.setLevel(logging.INFO)


def fields(**values: object) -> dict[str, object]:
    """For `log.info(..., extra=fields(name=value))`."""
    return {"fields": values}


def given_or_new_id(given: str) -> str:
    """For a request."""
    return given if _REQUEST_ID.fullmatch(given) else secrets.token_hex(8)


def request_id(session_id: str) -> str:
    """A session's id is the request's id, a dot, and a secret that must stay out of the logs."""
    public, dot, _ = session_id.partition(".")
    return public if dot else ""
