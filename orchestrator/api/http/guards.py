"""What an HTTP request must pass before it is served, and how a refusal looks."""

from collections.abc import Collection
from http import HTTPStatus
from typing import Any
from urllib.parse import urlsplit

from fastapi import HTTPException, Request
from starlette.exceptions import HTTPException as StarletteError

from specserve import errors
from specserve.protocol import limits
from specserve.rpc.security import Access, is_loopback

_STATUSES = (
    (errors.InvalidRequest, HTTPStatus.BAD_REQUEST),
    (errors.Unauthenticated, HTTPStatus.UNAUTHORIZED),
    (errors.NotFound, HTTPStatus.NOT_FOUND),
    (errors.Overflow, HTTPStatus.UNPROCESSABLE_ENTITY),
    (errors.Overloaded, HTTPStatus.TOO_MANY_REQUESTS),
    (errors.Unavailable, HTTPStatus.SERVICE_UNAVAILABLE),
    (errors.DeadlineExceeded, HTTPStatus.GATEWAY_TIMEOUT),
)
_CODES = (
    (errors.ContextLengthExceeded, "context_length_exceeded"),
    (errors.NotFound, "model_not_found"),
    (errors.Overflow, "model_overflow"),
)


def identify(request: Request, access: Access, is_local: bool, origins: Collection[str]) -> bytes:
    """Any web page can make a browser call a local server, even by pointing its own name at it."""
    if not access.keys:  # a page that lacks the key can do nothing
        host, origin = request.headers.get("host", ""), request.headers.get("origin")
        try:
            is_foreign = origin is not None and urlsplit(origin).netloc != host
            is_rebound = is_local and not is_loopback(urlsplit(f"//{host}").hostname or "")
        except ValueError:
            is_foreign = is_rebound = True
        is_allowed = origin is not None and (origin in origins or "*" in origins)
        if (is_foreign or is_rebound) and not is_allowed:
            reason = "without --api-key, only its own pages and --allowed-origins may use it"
            raise HTTPException(HTTPStatus.FORBIDDEN, reason)
    key = request.headers.get("x-api-key")  # as Anthropic's clients send it
    authorization = request.headers.get("authorization") or (key and f"Bearer {key}")
    return access.identify(authorization, request.state.certificate)


async def read_body(request: Request) -> bytes:
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > limits.MAX_REQUEST_BYTES:
            reason = f"the body is over the limit of {limits.MAX_REQUEST_BYTES} bytes"
            raise HTTPException(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, reason)
    # Parsed, a tiny value takes a hundred times its bytes, and other requests wait meanwhile.
    commas, brackets = limits.MAX_JSON_COMMAS, limits.MAX_JSON_BRACKETS
    could_have = len(body) > min(commas, brackets)
    if could_have and (body.count(b",") > commas or body.count(b"[") + body.count(b"{") > brackets):
        reason = f"the body is over the limit of {commas} commas or {brackets} opening brackets"
        raise HTTPException(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, reason)
    return bytes(body).removeprefix(b"\xef\xbb\xbf")


def describe(error: Exception) -> tuple[int, dict[str, Any]]:
    """The status, and a body in OpenAI's shape."""
    if isinstance(error, StarletteError):
        status, message = HTTPStatus(error.status_code), error.detail
    else:
        matches = (status for kind, status in _STATUSES if isinstance(error, kind))
        status, message = next(matches, HTTPStatus.INTERNAL_SERVER_ERROR), str(error)
    message = message.encode(errors="backslashreplace").decode()  # it may quote the request
    kind = "server_error" if status >= 500 else "invalid_request_error"
    code = next((code for known, code in _CODES if isinstance(error, known)), status.name.lower())
    return status, {"error": {"message": message, "type": kind, "param": None, "code": code}}
