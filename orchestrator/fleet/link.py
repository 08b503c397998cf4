"""The gRPC connection to one draft or target. Failures raise the classes of `specserve.errors`."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Iterator
from dataclasses import dataclass, field
from typing import Any

import grpc
from google.protobuf.message import DecodeError
from grpc_health.v1 import health_pb2, health_pb2_grpc

from orchestrator.fleet.batch_stream import BatchStream
from orchestrator.fleet.lone_calls import LoneCalls
from specserve import v1
from specserve.errors import SpecserveError, Unavailable, from_status
from specserve.rpc.channel import REPLICA_OPTIONS, REPLICA_PINGS, connect
from specserve.rpc.security import Tls, bearer

Health = health_pb2.HealthCheckResponse
_GREETING_SECONDS = 60.0
_POLL_SECONDS, _CHECK_SECONDS = 1.0, 5.0


@dataclass(frozen=True)
class Credentials:
    token: str | None = field(default=None, repr=False)
    tls: Tls | None = None


class Link:
    def __init__(self, service: str, address: str, name: str, credentials: Credentials) -> None:
        """`name` is the address as the user gave it, which is what a certificate must match."""
        self._service, self._address = f"specserve.v1.{service}", address
        self._metadata, self._tls = bearer(credentials.token), credentials.tls
        self._authority = (("grpc.default_authority", name),) if name != address else ()
        self._connect(pings=True)
        self._batch_service = f"specserve.v1.Batch{service}"
        self._batch_method = "VerifyBatch" if service == "Target" else "ProposeBatch"
        self.takes_batches = self._is_closed = False
        self._stream: BatchStream | None = None
        self._lone_calls = LoneCalls(self._send)

    async def follow_health(self) -> AsyncIterator[int]:
        """The service's `Health` status, and each change of it."""
        with self._translated():
            try:
                self.takes_batches = await self._check(self._batch_service) is not None
                # A user's own draft would hang up on frequent pings, and may lack health too.
                pings = self.takes_batches or not self._service.endswith("Draft")
                await self._reconnect(pings)
                async for status in self._watch() if pings else self._poll():
                    yield status
            except grpc.aio.AioRpcError:
                await self._reconnect(pings=True)  # without them, a dead connection would linger
                raise

    async def greet(self) -> v1.ModelInfoResponse:
        question = v1.ModelInfoRequest(include_tokenizer=True)
        info: v1.ModelInfoResponse = await self._send("Info", question, _GREETING_SECONDS)
        return info

    async def introduce(self, tokenizer: bytes) -> bytes:
        question = v1.IntroduceRequest(tokenizer=tokenizer)
        answer = await self._send("Introduce", question, _GREETING_SECONDS, self._batch_service)
        return bytes(answer.tokenizer_id)

    def new_batch(self) -> Any:
        return getattr(v1, f"{self._batch_method}Request")()

    def call_batch(self, request: Any, timeout: float) -> Awaitable[Any]:
        if not self.takes_batches:
            return self._lone_calls.call(request, timeout)
        if not (self._stream and self._stream.is_open):
            if self._is_closed:
                raise Unavailable(f"the connection to {self._address} was closed")
            rpc = self._channel.stream_stream(f"/{self._batch_service}/{self._batch_method}")
            response_type = getattr(v1, f"{self._batch_method}Response")
            self._stream = BatchStream(rpc(metadata=self._metadata), response_type)
        return self._stream.call(request, timeout)

    def cut_calls(self) -> None:
        """Fail the batches in progress. Later ones still go through."""
        self._lone_calls.close()
        if self._stream:
            self._stream.close()

    async def close(self) -> None:
        self._is_closed = True
        await self._channel.close()

    async def _send(
        self, method: str, request: Any, timeout: float | None, service: str = ""
    ) -> Any:
        response_type = getattr(v1, f"{'ModelInfo' if method == 'Info' else method}Response")
        try:
            with self._translated():
                rpc = self._channel.unary_unary(f"/{service or self._service}/{method}")
                data = request.SerializeToString()
                return response_type.FromString(
                    await rpc(data, timeout=timeout, metadata=self._metadata)
                )
        except asyncio.CancelledError:
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            raise Unavailable(f"the connection to {self._address} was closed") from None

    def _connect(self, pings: bool) -> None:
        options = REPLICA_OPTIONS + (REPLICA_PINGS if pings else ()) + self._authority
        self._channel, self._pings = connect(grpc.aio, self._address, self._tls, options), pings
        self._health = health_pb2_grpc.HealthStub(self._channel)

    async def _reconnect(self, pings: bool) -> None:
        if pings != self._pings:
            old = self._channel
            self._connect(pings)
            await old.close()

    async def _watch(self) -> AsyncIterator[int]:
        question = health_pb2.HealthCheckRequest(service=self._service)
        async for answer in self._health.Watch(question):
            yield answer.status

    async def _poll(self) -> AsyncIterator[int]:
        last = None
        while True:
            stated = await self._check(self._service)
            if last != (last := Health.SERVING if stated is None else stated):
                yield last
            await asyncio.sleep(_POLL_SECONDS)

    async def _check(self, service: str) -> int | None:
        """None if the server has nothing to say of that service."""
        question = health_pb2.HealthCheckRequest(service=service)
        try:
            status: int = (await self._health.Check(question, timeout=_CHECK_SECONDS)).status
        except grpc.aio.AioRpcError as error:
            if error.code() not in (grpc.StatusCode.NOT_FOUND, grpc.StatusCode.UNIMPLEMENTED):
                raise
            return None
        return status

    @contextlib.contextmanager
    def _translated(self) -> Iterator[None]:
        try:
            yield
        except DecodeError:
            raise SpecserveError(f"{self._address} sent no valid response") from None
        except grpc.aio.AioRpcError as error:
            raise from_status(error.code(), error.details()) from None
