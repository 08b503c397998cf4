"""Runs an orchestrator."""

import asyncio
import logging
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from orchestrator.fleet import POLL_SECONDS, Fleet
from orchestrator.http.app import build_app
from orchestrator.http.server import HttpServer
from orchestrator.link import Credentials
from orchestrator.service import OrchestratorService
from specserve.rpc.security import is_loopback
from specserve.rpc.server import Listening, Server, calm_the_collector, termination
from specserve.v1 import orchestrator_pb2

log = logging.getLogger(__name__)
DESCRIPTOR = orchestrator_pb2.DESCRIPTOR.services_by_name["Orchestrator"]
_READERS = 3  # large requests that are read at a time; tokenising one may take 100 MB


@dataclass(frozen=True)
class OrchestratorSettings:
    targets: Sequence[str]
    drafts: Sequence[str] = ()
    credentials: Credentials = Credentials()
    http_port: int | None = None
    max_requests: int = 1024
    target_wait: float = 30
    wait_for_draft: bool = False  # before first reporting ready


class Orchestrator:
    def __init__(self, settings: OrchestratorSettings, listening: Listening) -> None:
        self.server = Server(DESCRIPTOR, listening, key_flag="--api-key")
        self.fleet = Fleet(
            settings.targets, settings.drafts, settings.credentials, settings.target_wait
        )
        is_local = is_loopback(listening.host)
        self.service = OrchestratorService(
            self.fleet, settings.max_requests, is_local, self.server.registry
        )
        self.is_ready = False
        self._awaits_draft = settings.wait_for_draft and bool(settings.drafts)
        self.http: HttpServer | None = None
        if settings.http_port is not None:
            host, access = listening.host, listening.access
            app = build_app(self.service, lambda: self.is_ready, access, is_local)
            self.http = HttpServer(app, host, settings.http_port, access.tls)

    async def start(self) -> None:
        if self.http:
            self.http.start()
        await self.server.start(self.service, ready=False)

    async def follow_fleet(self) -> None:
        """Be ready while a request can be served. Raises SetupError if that can never be."""
        while True:
            self.fleet.report_refusals()
            self._awaits_draft &= not self.fleet.drafts.ready
            is_ready = bool(self.fleet.targets.ready) and not self._awaits_draft
            if is_ready != self.is_ready:
                self.is_ready = is_ready
                await self.server.set_ready(is_ready)
                log.info("ready to serve" if is_ready else "no target is in service")
            await asyncio.sleep(0.25 if self.is_ready else POLL_SECONDS)

    async def stop(self) -> None:
        self.is_ready = False
        await self.server.drain(lambda: self.service.open_requests)
        await self.server.stop()
        if self.http:
            await self.http.stop()
        await self.fleet.close()


async def run(settings: OrchestratorSettings, listening: Listening) -> None:
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(_READERS))
    orchestrator = Orchestrator(settings, listening)
    calm_the_collector()
    await orchestrator.start()
    tasks = [asyncio.create_task(work) for work in (orchestrator.follow_fleet(), termination())]
    done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    for task in tasks:
        task.cancel()
    await orchestrator.stop()
    for task in done:
        task.result()
