"""The HTTP routes."""

import time
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing
from pathlib import Path
from typing import Annotated

from fastapi import Depends, FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import FileResponse, JSONResponse
from fastapi.staticfiles import StaticFiles
from google.protobuf import json_format
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from orchestrator.api.anthropic import errors as anthropic_errors
from orchestrator.api.anthropic.requests import Messages
from orchestrator.api.dialects import DIALECTS
from orchestrator.api.http import guards
from orchestrator.api.http.dialect import Generation, Json
from orchestrator.api.http.generating import generate
from orchestrator.api.http.reader import BodyReader
from orchestrator.api.http.streams import DONE, EventStream, event, while_connected
from orchestrator.api.http.tagging import Tagging, tag
from orchestrator.api.http.tokens import Detokenization, Tokenization
from orchestrator.api.openai.requests import Prediction
from orchestrator.api.service import OrchestratorService
from orchestrator.request import off_loop_if_large
from specserve import v1
from specserve.errors import InvalidRequest, SpecserveError, Unavailable
from specserve.rpc.security import Access

_PLAYGROUND = Path(__file__).parents[1] / "playground"
_ONLY_OUR_FILES = "default-src 'self'; img-src data:; frame-ancestors 'none'"


def build_app(
    service: OrchestratorService,
    is_ready: Callable[[], bool],
    access: Access,
    is_local: bool,
    origins: Sequence[str],
) -> FastAPI:
    app = FastAPI(openapi_url=None)
    app.add_exception_handler(SpecserveError, _refuse)
    app.add_exception_handler(HTTPException, _refuse)
    app.add_exception_handler(ClientDisconnect, _nobody_listens)
    if origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=origins,
            allow_methods=["*"],
            allow_headers=["*"],
            expose_headers=["x-request-id", "request-id"],
        )
    app.add_middleware(Tagging, service.metrics.count_http)
    started, read = int(time.time()), BodyReader().read

    async def identify(request: Request) -> bytes:
        return guards.identify(request, access, is_local, origins)

    Caller = Annotated[bytes, Depends(identify)]

    def add_dialect(path: str, kind: type[Generation]) -> None:
        @app.post(path)
        async def answer(request: Request, caller: Caller) -> Response:
            return await generate(service, request, *await read(request, kind), caller)

    for dialect in DIALECTS.items():
        add_dialect(*dialect)

    @app.post("/v1/messages/count_tokens")
    async def count_tokens(request: Request, caller: Caller) -> Json:
        _, (message,) = await read(request, Messages)
        return {"input_tokens": len((await service.Tokenize(message, caller)).token_ids)}

    @app.post("/tokenize")
    async def tokenize(request: Request, caller: Caller) -> Response:
        _, (message,) = await read(request, Tokenization)
        found = await service.Tokenize(message, caller)
        sizes = {"count": len(found.token_ids), "max_model_len": found.context_length}
        return JSONResponse(sizes | {"tokens": found.token_ids[:]})

    @app.post("/detokenize")
    async def detokenize(request: Request, caller: Caller) -> Json:
        data = await guards.read_body(request)
        message = await off_loop_if_large(len(data), lambda: Detokenization.read(data).request())
        text = (await service.Detokenize(message, caller)).text
        return {"prompt": text, "content": text}  # for vLLM's clients, and for llama.cpp's

    def describe(model: v1.Model) -> Json:
        entry = {"id": model.name, "object": "model", "created": started, "owned_by": "specserve"}
        defaults = {
            # Rounded, since float32 holds 0.6 as 0.6000000238.
            field.name: dict(value) if field.is_repeated else round(value, 6)
            for field, value in model.default_sampling.ListFields()
        }
        return entry | {
            "max_model_len": model.context_length,
            "has_chat_template": model.has_chat_template,
            "system_fingerprint": model.system_fingerprint,
            "default_sampling": defaults,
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
        body, (message,) = await read(request, Prediction)
        response = await while_connected(request.receive, service.Generate(message, caller))
        return JSONResponse(body.prompt + response.text)

    @app.post("/generate")
    async def generate_stream(request: Request, caller: Caller) -> Response:
        """GenerateStream in protobuf's JSON, for the playground."""
        data = await guards.read_body(request)
        message = await off_loop_if_large(len(data), _parse_proto_json, data)
        return EventStream(_as_events(service.GenerateStream(tag(message, request), caller)))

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


async def _refuse(request: Request, error: Exception) -> JSONResponse:
    is_anthropic = request.url.path.startswith("/v1/messages")
    status, body = (anthropic_errors if is_anthropic else guards).describe(error)
    headers = {"Retry-After": "1"} if status in (429, 503) else None
    return JSONResponse(body, status, headers)


def _parse_proto_json(data: bytes) -> v1.GenerateRequest:
    try:
        return json_format.Parse(data, v1.GenerateRequest())
    except (json_format.ParseError, ValueError) as error:
        raise InvalidRequest(str(error).split("\n")[0][:300]) from None


async def _as_events(
    responses: AsyncGenerator[v1.GenerateResponse, None],
) -> AsyncGenerator[bytes, None]:
    async with aclosing(responses):
        yield event(json_format.MessageToDict(await anext(responses)))
        try:
            async for response in responses:
                yield event(json_format.MessageToDict(response))
        except SpecserveError as error:
            yield event(guards.describe(error)[1])
    yield DONE
