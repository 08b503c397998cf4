"""Reads the bodies of requests. Agents send the same tools each turn, so a few sets are kept."""

import functools
from contextlib import suppress
from typing import Any

import msgspec
from fastapi import Request
from pydantic import TypeAdapter

from orchestrator.api.http.dialect import Generation
from orchestrator.api.http.guards import read_body
from orchestrator.api.http.tagging import tag
from orchestrator.request import QUICK_BYTES, off_loop_if_large
from orchestrator.text.tool_list import LISTS_REMEMBERED, MOST_BYTES_REMEMBERED
from specserve import v1

_UNPARSED_FIELDS = msgspec.json.Decoder(dict[str, msgspec.Raw])


class BodyReader:
    def __init__(self) -> None:
        self._remembered = functools.lru_cache(LISTS_REMEMBERED)(_read_tools)

    async def read[G: Generation](
        self, request: Request, kind: type[G]
    ) -> tuple[G, list[v1.GenerateRequest]]:
        def parse(data: bytes) -> tuple[G, list[v1.GenerateRequest]]:
            body = self._parse(data, kind)
            return body, [tag(message, request) for message in body.requests()]

        data = await read_body(request)
        return await off_loop_if_large(len(data), parse, data)

    def _parse[G: Generation](self, data: bytes, kind: type[G]) -> G:
        if "tools" in kind.model_fields and len(data) > QUICK_BYTES:
            with suppress(ValueError, RecursionError):  # reading it whole names the fault
                fields = _UNPARSED_FIELDS.decode(data)
                if 0 < len(given := fields.pop("tools", b"")) <= MOST_BYTES_REMEMBERED:
                    tools = {"tools": self._remembered(kind, bytes(given))}
                    return kind.read(msgspec.json.encode(fields)).model_copy(update=tools)
        return kind.read(data)


def _read_tools(kind: type[Generation], data: bytes) -> Any:
    annotation: Any = kind.model_fields["tools"].annotation
    return TypeAdapter(annotation).validate_json(data)
