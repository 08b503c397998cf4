"""Runs an orchestrator."""

import asyncio
import logging
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from orchestrator.api.http.app import build_app
from orchestrator.api.http.server import HttpServer
from orchestrator.api.service import OrchestratorService
from orchestrator.fleet.fleet import POLL_SECONDS, Fleet
from orchestrator.fleet.link import Credentials
from orchestrator.profiling import Trace
from specserve.rpc import logs
from specserve.rpc.security import is_loopback
from specserve.rpc.server import Listening, Server, termination, tuning_interpreter, wait_while
from specserve.v1 import orchestrator_pb2

log = logging.getLogger(__name__)
DESCRIPTOR = orchestrator_pb2.DESCRIPTOR.services_by_name["Orchestrator"]
_SHARING = "anonymous callers share one prefix cache, so each can learn of the others' texts"
_NOT_SHARING = (
    "anonymous callers get no prefix cache, unless they send a cache_salt; "
    "--share-anonymous-cache gives them all one"
)
_LAST_WORD_SECONDS = 0.5
_READERS = 3  # large requests that are read at a time; tokenising one may take 100 MB


@dataclass(frozen=True)
class OrchestratorSettings:
    targets: Sequence[str]
    drafts: Sequence[str] = ()
    credentials: Credentials = Credentials()
    http_port: int | None = None
    max_requests: int = 1024
    target_wait: float = 30
    draft_wait: float = 0  # seconds after the first target, before reporting ready without one
    share_anonymous_cache: bool = False
    allowed_origins: Sequence[str] = ()
    trace_file: Path | None = None


class Orchestrator:
    def __init__(self, settings: OrchestratorSettings, listening: Listening) -> None:
        self.server = Server(DESCRIPTOR, listening, key_flag="--api-key")
        self.fleet = Fleet(
            settings.targets, settings.drafts, settings.credentials, settings.target_wait
        )
        is_local = is_loopback(listening.host)
        shares, self._trace = is_local or settings.share_anonymous_cache, Trace(settings.trace_file)
        if not (is_local or listening.access.keys or listening.access.tls.ca):
            logs.startup.info(_SHARING if shares else _NOT_SHARING)
        self.service = OrchestratorService(
            self.fleet, settings.max_requests, shares, self._trace, self.server.registry
        )
        self.is_ready = False
        self._draft_wait = settings.draft_wait if settings.drafts else 0
        self._first_target_at = 0.0
        self.http: HttpServer | None = None
        if settings.http_port is not None:
            host, access = listening.host, listening.access
            app = build_app(
                self.service, lambda: self.is_ready, access, is_local, settings.allowed_origins
            )
            self.http = HttpServer(app, host, settings.http_port, access.tls)

    async def start(self) -> None:
        if self.http:
            self.http.start()
        await self.server.start(self.service, ready=False)

    async def follow_fleet(self) -> None:
        """Be ready while a request can be served. Raises SetupError if that can never be."""
        while True:
            self.fleet.report_refusals()
            is_paired = self.fleet.pair()
            has_target = any(target.is_in_service for target in self.fleet.targets.replicas)
            if (is_ready := has_target and not self._awaits_draft(is_paired)) != self.is_ready:
                self.is_ready = is_ready
                await self.server.set_ready(is_ready)
                self._announce()
            await asyncio.sleep(0.25 if self.is_ready else POLL_SECONDS)

    async def stop(self) -> None:
        self.is_ready = False
        await self.server.drain(lambda: self.service.open_requests)
        # What is left is told why it ends: at its next round, or else as its call is cut off.
        self.fleet.is_closing = True
        await wait_while(lambda: self.service.open_requests, _LAST_WORD_SECONDS)
        if self.service.open_requests:
            for replica in self.fleet.replicas:
                replica.link.cut_calls()
            await wait_while(lambda: self.service.open_requests, _LAST_WORD_SECONDS)
        await self.fleet.close()
        await self.server.stop()
        if self.http:
            await self.http.stop()
        self._trace.close()
        await asyncio.to_thread(self.service.tracer.close)

    def _awaits_draft(self, is_paired: bool) -> bool:
        """Only at first, and not for long: a draft that never comes must cost only speed."""
        self._first_target_at = self._first_target_at or time.monotonic()
        if is_paired and any(draft.model or draft.refusal for draft in self.fleet.drafts.replicas):
            self._draft_wait = 0
        return time.monotonic() < self._first_target_at + self._draft_wait

    def _announce(self) -> None:
        if not self.is_ready:
            log.warning("no target is in service")
        elif self.http:
            places = logs.fields(grpc=self.server.address, http=self.http.url)
            logs.startup.info("ready to serve", extra=places)
        else:
            logs.startup.info("ready to serve")


async def run(settings: OrchestratorSettings, listening: Listening) -> None:
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(_READERS))
    with tuning_interpreter():
        orchestrator = Orchestrator(settings, listening)
    await orchestrator.start()
    tasks = [asyncio.create_task(work) for work in (orchestrator.follow_fleet(), termination())]
    done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    for task in tasks:
        task.cancel()
    await orchestrator.stop()
    for task in done:
        task.result()
