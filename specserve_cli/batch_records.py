"""Reads a line of OpenAI's batch format, which holds the body of an HTTP request."""

import json
from typing import Any

from specserve.errors import InvalidRequest, require


def is_batch_request(record: dict[str, Any]) -> bool:
    return "body" in record and "url" in record


def options(record: dict[str, Any]) -> dict[str, Any]:
    from orchestrator.api.dialects import DIALECTS  # slow to import, and seldom needed

    if (dialect := DIALECTS.get(str(record["url"]))) is None:
        raise InvalidRequest(f"url must be one of {', '.join(DIALECTS)}")
    body = dialect.read(json.dumps(record["body"]).encode())
    require(len(body.requests()) == 1, "a line may ask for only one choice")
    given = body.options() | body.inputs()[0]
    return {name: value for name, value in given.items() if value not in (None, [])}
