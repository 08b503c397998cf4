"""Ties the work of an HTTP request to its connection: a client that hangs up stops it."""

import asyncio
from collections.abc import AsyncGenerator, Coroutine, Sequence
from contextlib import aclosing, suppress
from typing import Any

from fastapi import Response
from pydantic_core import to_json
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

DONE = b"data: [DONE]\n\n"
_HEADERS = (
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold the events back
)


def event(data: Any, name: str = "") -> bytes:
    # In ASCII, since some clients would also end a line at U+2028.
    line = b"data: %s\n\n" % to_json(data, ensure_ascii=True)
    return b"event: %s\n%s" % (name.encode(), line) if name else line


async def merge[T](
    streams: Sequence[AsyncGenerator[T, None]],
) -> AsyncGenerator[tuple[int, T], None]:
    """Items as they come, each with the index of its stream. The first error ends them all."""
    if len(streams) == 1:  # which needs no task for each item
        async with aclosing(streams[0]) as stream:
            async for only in stream:
                yield 0, only
        return
    pending = {asyncio.ensure_future(anext(s, None)): index for index, s in enumerate(streams)}
    try:
        while pending:
            done, _ = await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
            for task in done:
                index = pending.pop(task)
                if (item := task.result()) is not None:
                    pending[asyncio.ensure_future(anext(streams[index], None))] = index
                    yield index, item
    finally:
        for task in pending:
            task.cancel()
        await asyncio.gather(*pending, return_exceptions=True)
        for stream in streams:
            await stream.aclose()


async def while_connected[T](receive: Receive, work: Coroutine[Any, Any, T]) -> T:
    task, hang_up = asyncio.create_task(work), asyncio.ensure_future(receive())
    try:
        await asyncio.wait([task, hang_up], return_when=asyncio.FIRST_COMPLETED)
        if task.done():
            return task.result()
        raise ClientDisconnect
    finally:
        task.cancel()
        hang_up.cancel()


class EventStream(Response):
    """Server-sent events. Nothing is sent before the first, so an early error has a status."""

    def __init__(self, events: AsyncGenerator[bytes, None]) -> None:
        super().__init__()
        self._events = events

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with suppress(ClientDisconnect):  # too late for a status, and nobody would read it
            await while_connected(receive, self._send(send))

    async def _send(self, send: Send) -> None:
        async with aclosing(self._events) as events:
            first = await anext(events)
            await send({"type": "http.response.start", "status": 200, "headers": [*_HEADERS]})
            await send({"type": "http.response.body", "body": first, "more_body": True})
            async for data in events:
                await send({"type": "http.response.body", "body": data, "more_body": True})
        await send({"type": "http.response.body", "body": b""})
