"""A gRPC server with health, reflection, metrics and a graceful end."""

import asyncio
import atexit
import contextlib
import gc
import logging
import signal
import socket
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import grpc
import prometheus_client
from google.protobuf.descriptor import ServiceDescriptor
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from specserve.errors import SetupError
from specserve.rpc.channel import SERVER_OPTIONS, join_address
from specserve.rpc.handlers import Handlers
from specserve.rpc.security import Access
from specserve.v1 import batch_pb2

log = logging.getLogger(__name__)
_Status = health_pb2.HealthCheckResponse


@dataclass(frozen=True)
class Listening:
    host: str = "127.0.0.1"  # or unix:PATH
    port: int = 0
    access: Access = Access()
    probe_port: int | None = None  # health alone, never encrypted: Kubernetes cannot probe TLS
    metrics_port: int | None = None
    drain_seconds: float = 30


class Server:
    """Takes its port at once, so that a busy one is reported before a model is loaded.

    The health service answers for "" while the process lives, and for the service's name while it
    should be sent work.
    """

    def __init__(self, descriptor: ServiceDescriptor, listening: Listening, key_flag: str) -> None:
        listening.access.check_exposure(listening.host, key_flag)
        self.registry = prometheus_client.CollectorRegistry()
        self._descriptor, self._listening = descriptor, listening
        self._health = health.aio.HealthServicer()
        self._draining = False
        self._servers: list[grpc.aio.Server] = []
        self.port = self._bind(listening.port, listening.access.tls.server_credentials())
        if listening.probe_port is not None:
            self.probe_port = self._bind(listening.probe_port, None)
        if listening.metrics_port is not None:
            host = "127.0.0.1" if listening.host.startswith("unix:") else listening.host
            listen(host, listening.metrics_port).close()
            prometheus_client.ProcessCollector(registry=self.registry)
            prometheus_client.start_http_server(listening.metrics_port, host, self.registry)

    @property
    def address(self) -> str:
        return join_address(self._listening.host, self.port)

    async def start(self, service: object, ready: bool = True) -> None:
        main, descriptors = self._servers[0], [self._descriptor]
        batches = batch_pb2.DESCRIPTOR.services_by_name.get(f"Batch{self._descriptor.name}")
        if batches and hasattr(service, batches.methods[0].name):
            descriptors.append(batches)
            await self._health.set(batches.full_name, _Status.SERVING)
        access = self._listening.access
        main.add_generic_rpc_handlers(
            [Handlers(d, service, access).for_grpc() for d in descriptors]
        )
        names = [*(d.full_name for d in descriptors), health.SERVICE_NAME, reflection.SERVICE_NAME]
        reflection.enable_server_reflection(names, main)
        await self.set_ready(ready)
        for server in self._servers:
            await server.start()
        log.info("%s is listening on %s", self._descriptor.name, self.address)

    async def set_ready(self, ready: bool) -> None:
        status = _Status.SERVING if ready and not self._draining else _Status.NOT_SERVING
        await self._health.set(self._descriptor.full_name, status)

    async def drain(self, is_busy: Callable[[], object]) -> None:
        """Ask for no more work, and wait a while for the work in hand."""
        self._draining = True
        await self.set_ready(False)
        await wait_while(is_busy, self._listening.drain_seconds)

    async def stop(self, grace: float = 0.2) -> None:
        await asyncio.gather(*(server.stop(grace) for server in self._servers))

    def _bind(self, port: int, credentials: grpc.ServerCredentials | None) -> int:
        host = self._listening.host
        if not host.startswith("unix:"):
            listen(host, port).close()  # gRPC would not say why it cannot bind
        server = grpc.aio.server(options=SERVER_OPTIONS)
        health_pb2_grpc.add_HealthServicer_to_server(self._health, server)
        self._servers.append(server)
        address = join_address(host, port)
        try:
            if credentials is None:
                return int(server.add_insecure_port(address))
            return int(server.add_secure_port(address, credentials))
        except RuntimeError:
            raise SetupError(f"cannot listen on {address}; check the TLS files, if any") from None


def listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host.strip("[]"), port), family=family, backlog=1024)
    except OSError as error:
        reason = (error.strerror or str(error)).split(" (while")[0]
        raise SetupError(f"cannot listen on {join_address(host, port)}: {reason}") from None


async def wait_while(is_busy: Callable[[], object], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while is_busy() and time.monotonic() < deadline:
        await asyncio.sleep(0.05)


@contextlib.contextmanager
def tuning_interpreter() -> Iterator[None]:
    """Around loading, so that Python's own pauses stay out of that and of the rounds."""
    gc.set_threshold(20_000)
    yield
    gc.freeze()  # or it would walk every library in mid-round
    atexit.register(gc.unfreeze)  # or Triton would report what is frozen as leaked
    sys.setswitchinterval(0.0005)  # a round takes the GIL often, from a thread that reads a schema


async def termination() -> None:
    """Return on SIGTERM."""
    received = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, received.set)
    await received.wait()
    log.info("draining")
