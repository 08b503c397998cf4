"""Ties the work of an HTTP request to its connection: a client that hangs up stops it."""

import asyncio
import json
from collections.abc import AsyncGenerator, Coroutine, Sequence
from contextlib import aclosing, suppress
from typing import Any

from fastapi import Response
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from orchestrator.api.http.guards import describe
from specserve.errors import SpecserveError


async def merge[T](
    streams: Sequence[AsyncGenerator[T, None]],
) -> AsyncGenerator[tuple[int, T], None]:
    """Items as they come, each with the index of its stream. The first error ends them all."""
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

    def __init__(self, events: AsyncGenerator[Any, None]) -> None:
        super().__init__()
        self._events = events

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with suppress(ClientDisconnect):  # too late for a status, and nobody would read it
            await while_connected(receive, self._send(send))

    async def _send(self, send: Send) -> None:
        async def write(data: str, more: bool = True) -> None:
            body = f"data: {data}\n\n".encode()
            await send({"type": "http.response.body", "body": body, "more_body": more})

        async with aclosing(self._events) as events:
            first = await anext(events)
            headers = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]
            await send({"type": "http.response.start", "status": 200, "headers": headers})
            try:
                await write(json.dumps(first))
                async for event in events:
                    await write(json.dumps(event))
            except SpecserveError as error:
                await write(json.dumps(describe(error)[1]))
        await write("[DONE]", more=False)
