"""Wraps every method of a service in the same checks: who is calling, and what went wrong."""

import asyncio
import functools
import logging
import ssl
from collections.abc import AsyncIterator
from contextlib import aclosing
from types import MappingProxyType
from typing import Any, NoReturn

import grpc
from google.protobuf import message_factory
from google.protobuf.descriptor import ServiceDescriptor
from google.protobuf.message import DecodeError

from specserve.errors import InvalidRequest, SpecserveError
from specserve.rpc.security import ANONYMOUS, Access

log = logging.getLogger(__name__)
_FIELDS = MappingProxyType(
    {"x-request-id": "request_id", "traceparent": "traceparent"}
)  # by metadata
_DETAILS = 600  # characters: each may take 12 bytes of a status, and clients refuse over 8 kB


class Handlers:
    """`service` has a method for each RPC.

    Most take the request and the caller's identity. One that streams both ways takes a function
    that reads a request, or None at the end, and a function that writes a response.
    """

    def __init__(self, descriptor: ServiceDescriptor, service: object, access: Access) -> None:
        self._descriptor, self._service, self._access = descriptor, service, access
        self._request_types = {
            method.name: message_factory.GetMessageClass(method.input_type)
            for method in descriptor.methods
        }

    def for_grpc(self) -> Any:
        table = {method.name: self._handler(method) for method in self._descriptor.methods}
        return grpc.method_handlers_generic_handler(self._descriptor.full_name, table)

    def _handler(self, method: Any) -> Any:
        name = method.name
        if method.client_streaming:
            return grpc.stream_stream_rpc_method_handler(functools.partial(self._exchange, name))
        if method.server_streaming:
            return grpc.unary_stream_rpc_method_handler(functools.partial(self._stream, name))
        return grpc.unary_unary_rpc_method_handler(functools.partial(self._unary, name))

    async def _unary(self, method: str, data: bytes, context: Any) -> bytes:
        try:
            response = await self._start(context, method, data)
        except Exception as error:
            await _abort(context, _for_caller(method, error))
        return bytes(response.SerializeToString())

    async def _stream(self, method: str, data: bytes, context: Any) -> None:
        try:
            async with aclosing(self._start(context, method, data)) as responses:
                async for response in responses:
                    await _write(context, response)
        except Exception as error:
            await _abort(context, _for_caller(method, error))

    async def _exchange(self, method: str, _: AsyncIterator[bytes], context: Any) -> None:
        async def read() -> Any:
            data = await context.read()
            return None if data is grpc.aio.EOF else _parse(self._request_types[method], data)

        try:
            self._identify(context)
            await getattr(self._service, method)(read, functools.partial(_write, context))
        except Exception as error:
            await _abort(context, _for_caller(method, error))

    def _start(self, context: Any, method: str, data: bytes) -> Any:
        caller, request = self._identify(context), _parse(self._request_types[method], data)
        for key, value in context.invocation_metadata():
            if (field := _FIELDS.get(key)) and getattr(request, field, None) == "":
                setattr(request, field, value)
        return getattr(self._service, method)(request, caller)

    def _identify(self, context: Any) -> bytes:
        if not self._access.keys and not self._access.tls.ca:
            return ANONYMOUS
        (pem, *_) = context.auth_context().get("x509_pem_cert") or [b""]
        certificate = ssl.PEM_cert_to_DER_cert(pem.decode()) if pem else None
        authorization = dict(context.invocation_metadata()).get("authorization")
        return self._access.identify(authorization, certificate)


async def _write(context: Any, response: Any) -> None:
    try:
        await context.write(response.SerializeToString())
    except grpc.aio.InternalError:  # how a write says that the caller has gone
        raise asyncio.CancelledError from None  # or gRPC would log that it cannot send a status


def _parse(kind: Any, data: bytes) -> Any:
    try:
        return kind.FromString(data)
    except DecodeError:
        raise InvalidRequest(f"the request is not a valid {kind.DESCRIPTOR.name}") from None


def _for_caller(method: str, error: Exception) -> SpecserveError:
    if isinstance(error, SpecserveError):
        return error
    log.exception("%s failed", method)
    return SpecserveError(f"{method} failed; the server's log has the cause")


async def _abort(context: Any, error: SpecserveError) -> NoReturn:
    await context.abort(error.code, str(error)[:_DETAILS])
    raise error
