"""The HTTP routes."""

import time
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from pathlib import Path
from typing import Annotated, Any

from fastapi import Depends, FastAPI, Request, Response
from fastapi.responses import FileResponse, JSONResponse
from fastapi.staticfiles import StaticFiles
from google.protobuf import json_format
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from orchestrator.api.http import guards
from orchestrator.api.http.streams import EventStream, merge, while_connected
from orchestrator.api.openai.replies import Json, Reply
from orchestrator.api.openai.requests import Chat, Completion, Generation, Prediction
from orchestrator.api.service import OrchestratorService
from orchestrator.fleet.catalog import Pin
from orchestrator.request import off_loop_if_large
from specserve import v1
from specserve.errors import InvalidRequest, SpecserveError, Unavailable
from specserve.responses import join_responses
from specserve.rpc.security import Access

_PLAYGROUND = Path(__file__).parents[1] / "playground"
_ONLY_OUR_FILES = "default-src 'self'; img-src data:; frame-ancestors 'none'"


def build_app(
    service: OrchestratorService, is_ready: Callable[[], bool], access: Access, is_local: bool
) -> FastAPI:
    app = FastAPI(openapi_url=None)
    app.add_exception_handler(SpecserveError, guards.refuse)
    app.add_exception_handler(HTTPException, guards.refuse)
    app.add_exception_handler(ClientDisconnect, _nobody_listens)
    started = int(time.time())

    async def identify(request: Request) -> bytes:
        return guards.identify(request, access, is_local)

    Caller = Annotated[bytes, Depends(identify)]

    @app.post("/v1/completions")
    async def completions(request: Request, caller: Caller) -> Response:
        return await _complete(service, request, Completion, caller)

    @app.post("/v1/chat/completions")
    async def chat(request: Request, caller: Caller) -> Response:
        return await _complete(service, request, Chat, caller)

    def describe(model: v1.Model) -> Json:
        entry = {"id": model.name, "object": "model", "created": started, "owned_by": "specserve"}
        defaults = model.default_sampling.ListFields()
        return entry | {
            "max_model_len": model.context_length,
            "has_chat_template": model.has_chat_template,
            "system_fingerprint": model.system_fingerprint,
            # Rounded, since float32 holds 0.6 as 0.6000000238.
            "default_sampling": {field.name: round(value, 6) for field, value in defaults},
        }

    @app.get("/v1/models")
    async def models(caller: Caller) -> Json:
        info = await service.Info(v1.InfoRequest(), caller)
        return {"object": "list", "data": [*map(describe, info.models)]}

    @app.get("/v1/models/{name:path}")
    async def model(name: str, caller: Caller) -> Json:
        return describe((await service.Info(v1.InfoRequest(model=name), caller)).models[0])

    @app.post("/predict")
    async def predict(request: Request, caller: Caller) -> Response:
        body, (message,) = await _read(request, Prediction)
        response = await while_connected(request.receive, service.Generate(message, caller))
        return JSONResponse(body.prompt + response.text)

    @app.post("/generate")
    async def generate(request: Request, caller: Caller) -> Response:
        """GenerateStream in protobuf's JSON, for the playground."""
        data = await guards.read_body(request)
        message = await off_loop_if_large(len(data), _parse_proto_json, data)
        return EventStream(_as_json(service.GenerateStream(message, caller)))

    @app.get("/health")
    async def health() -> Json:
        if not is_ready():
            raise Unavailable("not ready to serve")
        return {"status": "ok"}

    @app.get("/")
    async def playground() -> Response:
        headers = {"Content-Security-Policy": _ONLY_OUR_FILES}
        return FileResponse(_PLAYGROUND / "index.html", headers=headers)

    app.mount("/playground", StaticFiles(directory=_PLAYGROUND))
    return app


async def _nobody_listens(request: Request, error: Exception) -> Response:
    return Response(status_code=499)


async def _read[G: Generation](
    request: Request, kind: type[G]
) -> tuple[G, list[v1.GenerateRequest]]:
    def parse(data: bytes) -> tuple[G, list[v1.GenerateRequest]]:
        body = kind.read(data)
        return body, body.requests()

    data = await guards.read_body(request)
    return await off_loop_if_large(len(data), parse, data)


async def _complete(
    service: OrchestratorService, request: Request, kind: type[Generation], caller: bytes
) -> Response:
    body, messages = await _read(request, kind)
    pin = Pin(service.fleet.catalog, messages[0].model)
    parts = merge([service.GenerateStream(message, caller, pin) for message in messages])

    async def chunks() -> AsyncGenerator[Json, None]:
        async with aclosing(parts):
            index, part = await anext(parts)
            reply = Reply(body, part)
            for chunk in (*reply.openings(), reply.wrap([reply.choice(index, part)])):
                yield chunk
            async for index, part in parts:
                yield reply.wrap([reply.choice(index, part)])
        if body.stream_options.include_usage:
            yield reply.wrap([], with_usage=True)

    async def whole() -> Json:
        outputs: list[list[v1.GenerateResponse]] = [[] for _ in messages]
        async with aclosing(parts):
            async for index, part in parts:
                outputs[index].append(part)
        reply = Reply(body, outputs[0][0])
        choices = [reply.choice(index, join_responses(o)) for index, o in enumerate(outputs)]
        return reply.wrap(choices, with_usage=True)

    if body.stream:
        return EventStream(chunks())
    return JSONResponse(await while_connected(request.receive, whole()))


def _parse_proto_json(data: bytes) -> v1.GenerateRequest:
    try:
        return json_format.Parse(data, v1.GenerateRequest())
    except (json_format.ParseError, ValueError) as error:
        raise InvalidRequest(str(error).split("\n")[0][:300]) from None


async def _as_json(responses: AsyncGenerator[Any, None]) -> AsyncGenerator[Json, None]:
    async with aclosing(responses):
        async for response in responses:
            yield json_format.MessageToDict(response)
