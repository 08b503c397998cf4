"""The orchestrator's RPCs. The HTTP front calls the same methods."""

import hashlib
import logging
import secrets
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress

from opentelemetry.trace import Span, StatusCode
from prometheus_client import CollectorRegistry

from orchestrator.api.admission import Admission
from orchestrator.fleet.catalog import Pin, Replaced
from orchestrator.fleet.fleet import Fleet
from orchestrator.fleet.served_model import ServedModel
from orchestrator.metrics import Metrics
from orchestrator.profiling import Trace
from orchestrator.request import RequestReader, check_limits, off_loop_if_large
from orchestrator.speculation.failover import Loops
from orchestrator.speculation.stream import Stream
from orchestrator.speculation.surroundings import Surroundings
from orchestrator.text.echo import Echo
from orchestrator.text.output import Output
from orchestrator.text.prompt import read_prompt
from specserve import __version__, v1
from specserve.errors import SpecserveError
from specserve.protocol import limits
from specserve.protocol.decoding import check_count, check_token_ids
from specserve.responses import join_responses
from specserve.rpc import logs
from specserve.rpc.metrics import watch
from specserve.rpc.tracing import Tracer, traceparent_of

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
        self.metrics, self.tracer = Metrics(registry), Tracer("orchestrator")
        self.loops = Loops(Surroundings(fleet, self.metrics, trace))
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
        request.request_id = logs.given_or_new_id(request.request_id)
        request_id, outcome, usage = request.request_id, "cancelled", v1.Usage()
        span = self.tracer.start("generate", request.traceparent)
        pin, arrived = pin or Pin(self.fleet.catalog, request.model), time.perf_counter()
        try:
            with self._admission.admit(caller):
                while True:
                    with suppress(Replaced):
                        attempt = await self._start(request, pin, span, caller, arrived)
                        async with aclosing(attempt) as responses:
                            async for response in responses:
                                if response.finish_reason:
                                    outcome, usage = response.finish_reason, response.usage
                                    self.metrics.count_ending(response)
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
            self.metrics.requests.labels(outcome).inc()
            details = logs.fields(
                request_id=request_id,
                outcome=outcome,
                prompt_tokens=usage.prompt_tokens,
                output_tokens=usage.completion_tokens,
            )
            log.info("request ended", extra=details)
            span.set_attribute("specserve.request_id", request_id)
            span.set_attribute("gen_ai.response.finish_reasons", [outcome])
            span.set_attribute("gen_ai.usage.input_tokens", usage.prompt_tokens)
            span.set_attribute("gen_ai.usage.output_tokens", usage.completion_tokens)
            if not usage.prompt_tokens and outcome != "cancelled":
                span.set_status(StatusCode.ERROR, outcome)
            span.end()

    async def Tokenize(self, request: v1.GenerateRequest, caller: bytes) -> v1.TokenizeResponse:
        check_limits(request)
        with self._admission.admit(caller):
            model = await self.fleet.served_model(Pin(self.fleet.catalog, request.model))
            work = (read_prompt, request, model, False)
            tokens, *_ = await off_loop_if_large(request.ByteSize(), *work)
        return v1.TokenizeResponse(token_ids=tokens, context_length=model.context_length)

    async def Detokenize(
        self, request: v1.DetokenizeRequest, caller: bytes
    ) -> v1.DetokenizeResponse:
        with self._admission.admit(caller):
            model = await self.fleet.served_model(Pin(self.fleet.catalog, request.model))
            most = max(model.context_length, limits.MAX_TOKENIZED)
            check_count("token_ids", tokens := request.token_ids, most)
            check_token_ids("token_ids", tokens, model.vocab_size)
            text = await off_loop_if_large(len(tokens), model.tokenizer.decode, tokens[:], False)
        return v1.DetokenizeResponse(text=text)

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
        self, message: v1.GenerateRequest, pin: Pin, span: Span, caller: bytes, arrived: float
    ) -> AsyncGenerator[v1.GenerateResponse, None]:
        model = await self.fleet.served_model(pin)
        request = await self._reader.read(message, model)
        opening = v1.Opening(
            decoding=request.decoding_message,
            cache_scope=self._cache_scope(caller, message),
            tenant=hashlib.sha256(caller).digest()[:8],
            request_id=message.request_id,
            traceparent=traceparent_of(span),
            logprobs=request.logprobs,
            vocab_size=model.vocab_size,
            is_planned=request.gamma is None,
            priority=message.priority,
        )
        echoes = message.echo or message.HasField("prompt_logprobs")
        echo = Echo(message, request.prompt, model) if echoes else None
        stream = Stream(request, Output(request, model, arrived), opening, echo)
        return self.loops.generate(stream, model, pin)

    def _cache_scope(self, caller: bytes, message: v1.GenerateRequest) -> bytes:
        """A cache is shared only within a scope, so its timing tells nothing about others."""
        if message.HasField("cache_prompt") and not message.cache_prompt:
            return secrets.token_bytes(16)
        if salt := message.cache_salt:
            return hashlib.sha256(f"{caller.hex()} {salt}".encode()).digest()[:16]
        # Strangers on a network cannot be told apart, and so share nothing.
        return caller if caller or self._anonymous_share_cache else secrets.token_bytes(16)
