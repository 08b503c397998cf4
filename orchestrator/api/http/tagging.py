"""Gives each HTTP request its id, and counts the answers by status."""

from collections.abc import Callable

from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from specserve import v1
from specserve.rpc.logs import given_or_new_id


class Tagging:
    def __init__(self, app: ASGIApp, count: Callable[[int], None]) -> None:
        self._app, self._count = app, count

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        given = Headers(scope=scope).get("x-request-id", "")
        name = scope["request_id"] = given_or_new_id(given)

        async def tagged(message: Message) -> None:
            if message["type"] == "http.response.start":
                self._count(message["status"])
                # Anthropic's clients read the second.
                tags = [(header, name.encode()) for header in (b"x-request-id", b"request-id")]
                message["headers"] = [*message["headers"], *tags]
            await send(message)

        await self._app(scope, receive, tagged)


def tag(message: v1.GenerateRequest, request: Request) -> v1.GenerateRequest:
    message.request_id = message.request_id or request.scope["request_id"]
    message.traceparent = message.traceparent or request.headers.get("traceparent", "")
    return message
