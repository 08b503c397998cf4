"""Generate, GenerateStream and Info. The HTTP front calls the same methods."""

import hashlib
import logging
import secrets
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress

from prometheus_client import CollectorRegistry

from orchestrator.api.admission import Admission
from orchestrator.fleet.catalog import Pin, Replaced
from orchestrator.fleet.fleet import Fleet
from orchestrator.fleet.served_model import ServedModel
from orchestrator.metrics import Metrics
from orchestrator.profiling import Trace
from orchestrator.request import RequestReader
from orchestrator.speculation.failover import Loops
from orchestrator.speculation.stream import Stream
from orchestrator.speculation.surroundings import Surroundings
from orchestrator.text.output import Output
from specserve import __version__, v1
from specserve.errors import SpecserveError
from specserve.responses import join_responses
from specserve.rpc import logs
from specserve.rpc.metrics import watch

log = logging.getLogger(__name__)


class OrchestratorService:
    def __init__(
        self,
        fleet: Fleet,
        max_requests: int,
        anonymous_share_cache: bool,
        trace: Trace,
        registry: CollectorRegistry,
    ) -> None:
        self.fleet, self._anonymous_share_cache = fleet, anonymous_share_cache
        self._admission, self._reader = Admission(max_requests), RequestReader()
        self._metrics = Metrics(registry)
        self.loops = Loops(Surroundings(fleet, self._metrics, trace))
        watch(registry, "open_requests", "Requests admitted, not ended", lambda: self.open_requests)
        watch(registry, "targets", "Target replicas in service", lambda: len(fleet.targets.ready))
        watch(registry, "drafts", "Draft replicas in service", lambda: len(fleet.drafts.ready))

    @property
    def open_requests(self) -> int:
        return self._admission.open_requests

    async def Generate(self, request: v1.GenerateRequest, caller: bytes) -> v1.GenerateResponse:
        async with aclosing(self.GenerateStream(request, caller)) as responses:
            return join_responses([response async for response in responses])

    async def GenerateStream(
        self, request: v1.GenerateRequest, caller: bytes, pin: Pin | None = None
    ) -> AsyncGenerator[v1.GenerateResponse, None]:
        """Requests that share a `pin` are answered by the same version."""
        request_id, outcome, usage = secrets.token_hex(8), "cancelled", v1.Usage()
        pin, arrived = pin or Pin(self.fleet.catalog, request.model), time.perf_counter()
        try:
            with self._admission.admit(caller):
                while True:
                    with suppress(Replaced):
                        attempt = await self._start(request, pin, request_id, caller, arrived)
                        async with aclosing(attempt) as responses:
                            async for response in responses:
                                if response.finish_reason:
                                    outcome, usage = response.finish_reason, response.usage
                                    self._metrics.count_timings(response.timings)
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

    async def _start(
        self, message: v1.GenerateRequest, pin: Pin, request_id: str, caller: bytes, arrived: float
    ) -> AsyncGenerator[v1.GenerateResponse, None]:
        model = await self.fleet.served_model(pin)
        request = await self._reader.read(message, model)
        opening = v1.Opening(
            decoding=request.decoding_message,
            cache_scope=self._cache_scope(caller, message.cache_salt),
            tenant=hashlib.sha256(caller).digest()[:8],
            request_id=request_id,
            logprobs=request.logprobs,
            vocab_size=model.vocab_size,
            is_planned=request.gamma is None,
        )
        stream = Stream(request, Output(request, model, arrived), opening)
        return self.loops.generate(stream, model, pin)

    def _cache_scope(self, caller: bytes, salt: str) -> bytes:
        """A cache is shared only within a scope, so its timing tells nothing about others."""
        if salt:
            return hashlib.sha256(f"{caller.hex()} {salt}".encode()).digest()[:16]
        # Strangers on a network cannot be told apart, and so share nothing.
        return caller if caller or self._anonymous_share_cache else secrets.token_bytes(16)
