"""A refusal in Anthropic's shape."""

from types import MappingProxyType
from typing import Any

from orchestrator.api.http import guards
from specserve.errors import ContextLengthExceeded

_KINDS = MappingProxyType(
    {401: "authentication_error", 403: "permission_error", 404: "not_found_error"}
    | {413: "request_too_large", 429: "rate_limit_error", 503: "overloaded_error"}
    | {504: "timeout_error"}
)


def describe(error: Exception) -> tuple[int, dict[str, Any]]:
    status, body = guards.describe(error)
    kind = _KINDS.get(status, "api_error" if status >= 500 else "invalid_request_error")
    # On these words, its agents shorten their history.
    opening = "prompt is too long: " * isinstance(error, ContextLengthExceeded)
    message = opening + body["error"]["message"]
    return status, {"type": "error", "error": {"type": kind, "message": message}}
