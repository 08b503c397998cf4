"""Answers a request in any dialect, whole or as a stream."""

from collections.abc import AsyncGenerator
from contextlib import aclosing

from fastapi import Request, Response
from fastapi.responses import JSONResponse

from orchestrator.api.http.dialect import Generation, Json
from orchestrator.api.http.guards import read_body
from orchestrator.api.http.streams import EventStream, merge, while_connected
from orchestrator.api.service import OrchestratorService
from orchestrator.fleet.catalog import Pin
from orchestrator.request import off_loop_if_large
from specserve import v1
from specserve.errors import SpecserveError
from specserve.responses import join_responses


async def read[G: Generation](
    request: Request, kind: type[G]
) -> tuple[G, list[v1.GenerateRequest]]:
    def parse(data: bytes) -> tuple[G, list[v1.GenerateRequest]]:
        body = kind.read(data)
        return body, [tag(message, request) for message in body.requests()]

    data = await read_body(request)
    return await off_loop_if_large(len(data), parse, data)


def tag(message: v1.GenerateRequest, request: Request) -> v1.GenerateRequest:
    message.request_id = message.request_id or request.scope["request_id"]
    message.traceparent = message.traceparent or request.headers.get("traceparent", "")
    return message


async def generate(
    service: OrchestratorService, request: Request, kind: type[Generation], caller: bytes
) -> Response:
    body, messages = await read(request, kind)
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
