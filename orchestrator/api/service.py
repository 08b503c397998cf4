"""Generate, GenerateStream and Info. The HTTP front calls the same methods."""

import hashlib
import logging
import secrets
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress

from prometheus_client import CollectorRegistry

from orchestrator.fleet.catalog import Pin, Replaced
from orchestrator.fleet.fleet import Fleet
from orchestrator.fleet.served_model import ServedModel
from orchestrator.fleet.sessions import DraftSession, Owner, TargetSession
from orchestrator.metrics import Metrics
from orchestrator.request import read_request
from orchestrator.speculation.drafting import Drafter
from orchestrator.speculation.loop import speculate
from orchestrator.text.output import Output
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
        self, request: v1.GenerateRequest, caller: bytes, pin: Pin | None = None
    ) -> AsyncGenerator[v1.GenerateResponse, None]:
        """Requests that share a `pin` are answered by the same version."""
        request_id, outcome, usage = secrets.token_hex(8), "cancelled", v1.Usage()
        pin, arrived = pin or Pin(self.fleet.catalog, request.model), time.perf_counter()
        self.open_requests += 1
        try:
            if self.open_requests > self._max_requests:
                raise Overloaded(f"{self._max_requests} requests are open already; try again later")
            while True:
                with suppress(Replaced):
                    attempt = self._generate(request, pin, request_id, caller, arrived)
                    async with aclosing(attempt) as responses:
                        async for response in responses:
                            if response.finish_reason:
                                outcome, usage = response.finish_reason, response.usage
                            yield response
                    return
        except SpecserveError as error:
            outcome = error.code.name.lower()
            raise
        except Exception:
            outcome = "internal"
            log.exception("request failed", extra=logs.fields(request_id=request_id))
            raise SpecserveError("the request failed; the server's log has the cause") from None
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
        model = await self.fleet.served_model(Pin(self.fleet.catalog, request.model))
        others = [other for other in self.fleet.catalog.in_service() if other is not model]
        models, drafts = [*map(self._describe, [model, *others])], self.fleet.drafts_for(model)
        return v1.InfoResponse(
            target_model=model.name,
            draft_model=drafts[0].model.name if drafts and drafts[0].model else "",
            context_length=model.context_length,
            vocab_size=model.vocab_size,
            has_chat_template=bool(model.chat),
            target_replicas=models[0].target_replicas,
            draft_replicas=len(drafts),
            version=__version__,
            models=models,
        )

    def _describe(self, model: ServedModel) -> v1.Model:
        return v1.Model(
            name=model.name,
            system_fingerprint=model.fingerprint,
            context_length=model.context_length,
            has_chat_template=bool(model.chat),
            default_sampling=model.default_sampling,
            target_replicas=len(self.fleet.targets_for(model)),
            draft_replicas=len(self.fleet.drafts_for(model)),
        )

    async def _generate(
        self, message: v1.GenerateRequest, pin: Pin, request_id: str, caller: bytes, arrived: float
    ) -> AsyncGenerator[v1.GenerateResponse, None]:
        model = await self.fleet.served_model(pin)
        request = await read_request(message, model)
        output = Output(request, model, arrived)
        session_id = f"{request_id}.{secrets.token_hex(16)}"
        scope = self._cache_scope(caller, message.cache_salt)
        owner = Owner(self.fleet, model, session_id, scope, self._metrics)
        drafter = Drafter(request, model.vocab_size, DraftSession(owner))
        target = TargetSession(owner, pin, final_length=len(request.prompt) + request.max_tokens)
        async with aclosing(speculate(request, drafter, target)) as rounds:
            async for done in rounds:
                pin.fix(model)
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
