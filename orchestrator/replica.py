"""The connection to one draft or target, and what is known about it."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Coroutine
from dataclasses import dataclass, field
from typing import Any

import grpc
from google.protobuf.message import DecodeError
from grpc_health.v1 import health_pb2, health_pb2_grpc

from orchestrator.planner import Planner
from orchestrator.prefixes import RecentPrefixes
from orchestrator.turns import Turns
from specserve import v1
from specserve.errors import SetupError, SpecserveError, Unavailable, from_status
from specserve.rpc import carrier
from specserve.rpc.channel import REPLICA_OPTIONS, connect
from specserve.rpc.security import Tls, bearer

log = logging.getLogger(__name__)
_RETRY_SECONDS = 0.1

Admit = Callable[[v1.ModelInfoResponse], Awaitable[None]]  # raises SetupError to keep a replica out


@dataclass(frozen=True)
class Credentials:
    token: str | None = field(default=None, repr=False)
    tls: Tls | None = None


class Replica:
    def __init__(self, service: str, address: str, name: str, credentials: Credentials) -> None:
        """`name` is the address as the user gave it, which is what a certificate must match."""
        self.service, self.address = service, address
        self.info = v1.ModelInfoResponse()
        self.refusal: SetupError | None = None
        self.load = 0  # requests of this orchestrator
        self.others = 0  # requests of other orchestrators, as last seen
        self.failures = 0  # in a row
        self.planner = Planner()
        self.turns = Turns()
        self.prefixes = RecentPrefixes()
        self._is_serving = False
        self._rests_until = 0.0
        self._probe: asyncio.Task[None] | None = None
        self._background: set[asyncio.Task[None]] = set()
        self._metadata = bearer(credentials.token)
        authority = (("grpc.default_authority", name),) if name != address else ()
        self._channel = connect(grpc.aio, address, credentials.tls, REPLICA_OPTIONS + authority)
        self._stub: Any = {"Draft": v1.DraftStub, "Target": v1.TargetStub}[service](self._channel)
        self._health = health_pb2_grpc.HealthStub(self._channel)
        self._offers_carrier = False
        self._carrier: carrier.CarrierStream | None = None

    def __str__(self) -> str:
        return f"{self.service.lower()} at {self.address}"

    @property
    def is_ready(self) -> bool:
        """Whether it should be given new requests."""
        return self._is_serving and not self._is_suspended and time.monotonic() >= self._rests_until

    @property
    def sharers(self) -> int:
        """The requests that share its passes."""
        return max(1, self.load + self.others)

    def rest(self, seconds: float) -> None:
        self._rests_until = time.monotonic() + seconds

    def suspend(self, probe: Callable[["Replica"], Coroutine[Any, Any, None]]) -> None:
        """Give it no new requests until `probe` returns, or it has been away and come back."""
        if not self._is_suspended:
            self._probe = self.spawn(probe(self))

    async def call(self, method: str, request: Any, timeout: float) -> Any:
        send = self._send_carried if self._offers_carrier else self._send_alone
        data = await send(method, request.SerializeToString(), timeout)
        try:
            return getattr(v1, f"{method}Response").FromString(data)
        except DecodeError:
            raise SpecserveError(f"{self} sent no valid response") from None

    async def watch(self, admit: Admit) -> None:
        """Follow the replica's health. It may come back as another model, so greet it each time."""
        question = health_pb2.HealthCheckRequest(service=f"specserve.v1.{self.service}")
        reason = None
        while True:
            try:
                async for answer in self._health.Watch(question):
                    if answer.status == answer.SERVICE_UNKNOWN:
                        self._refuse(SetupError(f"it is not a {self.service} service"))
                    self._set_serving(answer.status == answer.SERVING and await self._greet(admit))
            except grpc.aio.AioRpcError as error:
                if reason != (reason := error.details()):
                    log.info("waiting for the %s: %s", self, reason)
            self._set_serving(False)
            await asyncio.sleep(_RETRY_SECONDS)

    def spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Run a call that nobody waits for."""
        task = asyncio.create_task(work)
        self._background.add(task)
        task.add_done_callback(self._background.discard)
        return task

    async def close(self) -> None:
        self._set_serving(False)
        if self._background:  # a moment for the last Releases
            await asyncio.wait(self._background, timeout=0.5)
        for task in self._background:
            task.cancel()
        await self._channel.close()

    @property
    def _is_suspended(self) -> bool:
        return self._probe is not None and not self._probe.done()

    async def _send_carried(self, method: str, request: bytes, timeout: float) -> bytes:
        if not (self._carrier and self._carrier.is_open):
            self._carrier = carrier.CarrierStream(self._channel, self._metadata)
        return await self._carrier.call(method, request, timeout)

    async def _send_alone(self, method: str, request: bytes, timeout: float) -> bytes:
        rpc = self._channel.unary_unary(f"/specserve.v1.{self.service}/{method}")
        try:
            response: bytes = await rpc(request, timeout=timeout, metadata=self._metadata)
        except grpc.aio.AioRpcError as error:
            if error.code() == grpc.StatusCode.CANCELLED:  # by a server that is shutting down
                raise Unavailable(f"{self.address} is shutting down") from None
            raise from_status(error.code(), error.details()) from None
        return response

    async def _greet(self, admit: Admit) -> bool:
        question = v1.ModelInfoRequest(include_tokenizer=True)
        try:
            info = await self._stub.Info(question, timeout=60, metadata=self._metadata)
            self._offers_carrier = await self._offers(carrier.SERVICE_NAME)
            await admit(info)
        except grpc.aio.AioRpcError as error:
            if error.code() != grpc.StatusCode.UNAUTHENTICATED:
                raise
            self._refuse(SetupError("it does not accept this orchestrator's --service-token"))
            return False
        except Exception as error:  # a SetupError, or a tokenizer that cannot be read
            self._refuse(error)
            return False
        info.ClearField("tokenizer")
        self.info, self.refusal = v1.ModelInfoResponse.FromString(info.SerializeToString()), None
        self.planner.observe_info(info)
        return True

    async def _offers(self, service: str) -> bool:
        try:
            await self._health.Check(health_pb2.HealthCheckRequest(service=service), timeout=60)
        except grpc.aio.AioRpcError as error:
            if error.code() not in (grpc.StatusCode.NOT_FOUND, grpc.StatusCode.UNIMPLEMENTED):
                raise
            return False
        return True

    def _refuse(self, error: Exception) -> None:
        self.refusal = SetupError(f"{self} is kept out: {error}")

    def _set_serving(self, is_serving: bool) -> None:
        if is_serving != self._is_serving:
            log.info("%s %s", self, "joined" if is_serving else "left")
            self._rests_until = 0.0
            if self._probe:
                self._probe.cancel()
        self._is_serving = is_serving
