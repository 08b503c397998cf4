"""The gRPC connection to one draft or target. Failures raise the classes of `specserve.errors`."""

import contextlib
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass, field
from typing import Any

import grpc
from google.protobuf.message import DecodeError
from grpc_health.v1 import health_pb2, health_pb2_grpc

from specserve import v1
from specserve.errors import SpecserveError, Unavailable, from_status
from specserve.rpc import carrier
from specserve.rpc.channel import REPLICA_OPTIONS, connect
from specserve.rpc.security import Tls, bearer

Health = health_pb2.HealthCheckResponse
_GREETING_SECONDS = 60.0


@dataclass(frozen=True)
class Credentials:
    token: str | None = field(default=None, repr=False)
    tls: Tls | None = None


class Link:
    def __init__(self, service: str, address: str, name: str, credentials: Credentials) -> None:
        """`name` is the address as the user gave it, which is what a certificate must match."""
        self._service, self._address = f"specserve.v1.{service}", address
        self._metadata = bearer(credentials.token)
        authority = (("grpc.default_authority", name),) if name != address else ()
        self._channel = connect(grpc.aio, address, credentials.tls, REPLICA_OPTIONS + authority)
        self._health = health_pb2_grpc.HealthStub(self._channel)
        self._offers_carrier = False
        self._carrier: carrier.CarrierStream | None = None

    async def follow_health(self) -> AsyncIterator[int]:
        """The service's `Health` status, and each change of it."""
        with self._translated():
            question = health_pb2.HealthCheckRequest(service=self._service)
            async for answer in self._health.Watch(question):
                yield answer.status

    async def greet(self) -> v1.ModelInfoResponse:
        """Learn what it serves, and how to call it."""
        question = v1.ModelInfoRequest(include_tokenizer=True).SerializeToString()
        answer = await self._send_alone("Info", question, _GREETING_SECONDS)
        with self._translated():
            self._offers_carrier = await self._offers(carrier.SERVICE_NAME)
            return v1.ModelInfoResponse.FromString(answer)

    async def call(self, method: str, request: Any, timeout: float) -> Any:
        send = self._send_carried if self._offers_carrier else self._send_alone
        answer = await send(method, request.SerializeToString(), timeout)
        with self._translated():
            return getattr(v1, f"{method}Response").FromString(answer)

    async def close(self) -> None:
        await self._channel.close()

    async def _send_carried(self, method: str, request: bytes, timeout: float) -> bytes:
        if not (self._carrier and self._carrier.is_open):
            self._carrier = carrier.CarrierStream(self._channel, self._metadata)
        return await self._carrier.call(method, request, timeout)

    async def _send_alone(self, method: str, request: bytes, timeout: float) -> bytes:
        rpc = self._channel.unary_unary(f"/{self._service}/{method}")
        with self._translated():
            response: bytes = await rpc(request, timeout=timeout, metadata=self._metadata)
        return response

    async def _offers(self, service: str) -> bool:
        question = health_pb2.HealthCheckRequest(service=service)
        try:
            await self._health.Check(question, timeout=_GREETING_SECONDS)
        except grpc.aio.AioRpcError as error:
            if error.code() not in (grpc.StatusCode.NOT_FOUND, grpc.StatusCode.UNIMPLEMENTED):
                raise
            return False
        return True

    @contextlib.contextmanager
    def _translated(self) -> Iterator[None]:
        try:
            yield
        except DecodeError:
            raise SpecserveError(f"{self._address} sent no valid response") from None
        except grpc.aio.AioRpcError as error:
            if error.code() == grpc.StatusCode.CANCELLED:  # by a server that is shutting down
                raise Unavailable(f"{self._address} is shutting down") from None
            raise from_status(error.code(), error.details()) from None
