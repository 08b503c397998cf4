"""Generate, GenerateStream and Info. The HTTP front calls the same methods."""

import hashlib
import logging
import secrets
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing

from prometheus_client import CollectorRegistry

from orchestrator.drafting import Drafter
from orchestrator.fleet import Fleet
from orchestrator.metrics import Metrics
from orchestrator.output import Output
from orchestrator.request import read_request
from orchestrator.sessions import DraftSession, TargetSession
from orchestrator.speculation import speculate
from specserve import __version__, v1
from specserve.errors import Overloaded, SpecserveError
from specserve.responses import join_responses
from specserve.rpc import logs
from specserve.rpc.metrics import watch

log = logging.getLogger(__name__)


class OrchestratorService:
    def __init__(
        self, fleet: Fleet, max_requests: int, is_local: bool, registry: CollectorRegistry
    ) -> None:
        self.fleet = fleet
        self.open_requests = 0
        self._max_requests, self._is_local = max_requests, is_local
        self._metrics = Metrics(registry)
        watch(registry, "open_requests", "Requests admitted, not ended", lambda: self.open_requests)
        watch(registry, "targets", "Target replicas in service", lambda: len(fleet.targets.ready))
        watch(registry, "drafts", "Draft replicas in service", lambda: len(fleet.drafts.ready))

    async def Generate(self, request: v1.GenerateRequest, caller: bytes) -> v1.GenerateResponse:
        async with aclosing(self.GenerateStream(request, caller)) as responses:
            return join_responses([response async for response in responses])

    async def GenerateStream(
        self, request: v1.GenerateRequest, caller: bytes
    ) -> AsyncGenerator[v1.GenerateResponse, None]:
        request_id, outcome, usage = secrets.token_hex(8), "cancelled", v1.Usage()
        self.open_requests += 1
        try:
            if self.open_requests > self._max_requests:
                raise Overloaded(f"{self._max_requests} requests are open already; try again later")
            async with aclosing(self._generate(request, request_id, caller)) as responses:
                async for response in responses:
                    if response.finish_reason:
                        outcome, usage = response.finish_reason, response.usage
                    yield response
        except SpecserveError as error:
            outcome = error.code.name.lower()
            raise
        finally:
            self.open_requests -= 1
            self._metrics.requests.labels(outcome).inc()
            details = logs.fields(
                request_id=request_id,
                outcome=outcome,
                prompt_tokens=usage.prompt_tokens,
                output_tokens=usage.completion_tokens,
            )
            log.info("request ended", extra=details)

    async def Info(self, request: v1.InfoRequest, caller: bytes) -> v1.InfoResponse:
        model, drafts = await self.fleet.served_model(), self.fleet.drafts.ready
        return v1.InfoResponse(
            target_model=model.name,
            draft_model=drafts[0].info.model if drafts else "",
            context_length=model.context_length,
            vocab_size=model.vocab_size,
            has_chat_template=bool(model.chat),
            target_replicas=len(self.fleet.targets.ready),
            draft_replicas=len(drafts),
            version=__version__,
        )

    async def _generate(
        self, message: v1.GenerateRequest, request_id: str, caller: bytes
    ) -> AsyncGenerator[v1.GenerateResponse, None]:
        arrived = time.perf_counter()
        model = await self.fleet.served_model()
        request = await read_request(message, model)
        output = Output(request, model, arrived)
        scope = self._cache_scope(caller, message.cache_salt)
        session = (self.fleet, f"{request_id}.{secrets.token_hex(16)}", scope, self._metrics)
        drafter = Drafter(request, model.vocab_size, DraftSession(*session))
        target = TargetSession(*session, final_length=len(request.prompt) + request.max_tokens)
        async with aclosing(speculate(request, drafter, target)) as rounds:
            async for done in rounds:
                response = output.add(done)
                self._metrics.count_round(done.draft.tree, len(done.kept), len(response.token_ids))
                if response.finish_reason:
                    break
                yield response
        self._metrics.count_timings(response.timings)
        yield response

    def _cache_scope(self, caller: bytes, salt: str) -> bytes:
        """A cache is shared only within a scope, so its timing tells nothing about others."""
        if salt:
            return hashlib.sha256(f"{caller.hex()} {salt}".encode()).digest()[:16]
        # Strangers on a network cannot be told apart, and so share nothing.
        return caller if caller or self._is_local else secrets.token_bytes(16)
