"""Answers a request in any dialect, whole or as a stream."""

from collections.abc import AsyncGenerator
from contextlib import aclosing

from fastapi import Request, Response
from fastapi.responses import JSONResponse

from orchestrator.api.http.dialect import Generation, Json
from orchestrator.api.http.streams import EventStream, merge, while_connected
from orchestrator.api.service import OrchestratorService
from orchestrator.fleet.catalog import Pin
from specserve import v1
from specserve.errors import SpecserveError
from specserve.responses import join_responses


async def generate(
    service: OrchestratorService,
    request: Request,
    body: Generation,
    messages: list[v1.GenerateRequest],
    caller: bytes,
) -> Response:
    pin = Pin(service.fleet.catalog, messages[0].model)
    parts = merge([service.GenerateStream(message, caller, pin) for message in messages])

    async def events() -> AsyncGenerator[bytes, None]:
        async with aclosing(parts):
            index, part = await anext(parts)
            reply = body.reply(part)
            yield b"".join([*reply.opening(), *reply.add(index, part)])
            try:
                async for index, part in parts:
                    if data := b"".join(reply.add(index, part)):
                        yield data
            except SpecserveError as error:
                yield b"".join(reply.failure(error))
            else:
                yield b"".join(reply.ending())

    async def whole() -> Json:
        outputs: list[list[v1.GenerateResponse]] = [[] for _ in messages]
        async with aclosing(parts):
            async for index, part in parts:
                outputs[index].append(part)
        return body.reply(outputs[0][0]).whole([*map(join_responses, outputs)])

    if body.stream:
        return EventStream(events())
    return JSONResponse(await while_connected(request.receive, whole()))
