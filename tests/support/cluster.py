"""Real gRPC and HTTP servers on loopback, in the test's own process."""

import asyncio
import contextlib
import time
from dataclasses import dataclass

import openai

import draft_service.main
import target_service.main
from orchestrator.main import Orchestrator, OrchestratorSettings
from specserve import v1
from specserve.client import AsyncClient
from specserve.engine.settings import ModelSettings
from specserve.rpc.server import Listening, Server


async def until(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        await asyncio.sleep(0.01)


@dataclass
class Node:
    server: Server
    service: object

    @property
    def address(self):
        return self.server.address

    async def info(self):
        return await self.service.Info(v1.ModelInfoRequest(), b"")


class Cluster(contextlib.AsyncExitStack):
    def __init__(self):
        super().__init__()
        self.nodes = []

    async def target(self, model, listening=None, **settings):
        return await self._model(target_service.main, model, listening, settings)

    async def draft(self, model, listening=None, **settings):
        return await self._model(draft_service.main, model, listening, settings)

    async def fake(self, main, service):
        server = Server(main.DESCRIPTOR, Listening(), "")
        await server.start(service)
        self.push_async_callback(server.stop)
        return Node(server, service)

    async def orchestrator(self, targets, drafts=(), listening=None, wait=True, **settings):
        targets, drafts = ([getattr(n, "address", n) for n in nodes] for nodes in (targets, drafts))
        listening = listening or Listening(drain_seconds=0)
        self.front = front = Orchestrator(
            OrchestratorSettings(targets, drafts, **settings), listening
        )
        await front.start()
        self.push_async_callback(front.stop)
        self.following = asyncio.create_task(front.follow_fleet())
        self.callback(self.following.cancel)
        if wait:
            fleet, count = front.fleet, len(targets) + len(drafts)
            await until(
                lambda: front.is_ready and len(fleet.targets.ready + fleet.drafts.ready) == count
            )
            await until(fleet.pair)
        return await self.client(front.server.address)

    async def client(self, address, **options):
        return await self.enter_async_context(AsyncClient(address, timeout=60, **options))

    async def serve(self, target, draft=None, **settings):
        """A client of one target, and of one draft if named."""
        drafts = [await self.draft(draft)] if draft else []
        return await self.orchestrator([await self.target(target)], drafts, **settings)

    async def replace(self, target, model, **settings):
        """Kill a target, and start another at its address."""
        await target.server.stop(grace=0)
        return await self.target(model, Listening(port=target.server.port), **settings)

    async def openai(self):
        url = f"{self.front.http.url}/v1"
        api = openai.AsyncOpenAI(base_url=url, api_key="-", max_retries=0)
        return await self.enter_async_context(api)

    def metric(self, name, **labels):
        return self.front.server.registry.get_sample_value(f"specserve_{name}", labels) or 0

    async def wait_until_empty(self):
        await until(lambda: not any(node.service.session_count for node in self.nodes))
        for node in self.nodes:
            assert (await node.info()).cache_tokens_used == 0

    async def _model(self, main, model, listening, settings):
        server = Server(main.DESCRIPTOR, listening or Listening(), "--service-token")
        settings = ModelSettings(model, **{"threads": 1, "cache_gb": 0.05} | settings)
        service = main.build(settings, server.registry)
        await server.start(service)
        self.callback(service.close)
        self.push_async_callback(server.stop)
        self.nodes.append(Node(server, service))
        return self.nodes[-1]
