"""OpenTelemetry spans, sent where the standard OTEL_EXPORTER_OTLP_* variables say, if anywhere."""

import os
from typing import Any

from opentelemetry import trace
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

_ENDPOINTS = ("OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")


class Tracer:
    def __init__(self, service: str) -> None:
        self.is_on = any(map(os.environ.get, _ENDPOINTS))
        self._provider = _open_provider(f"specserve-{service}") if self.is_on else None

    def start(self, name: str, traceparent: str) -> trace.Span:
        if self._provider is None:
            return trace.INVALID_SPAN
        parent = TraceContextTextMapPropagator().extract({"traceparent": traceparent})
        span: trace.Span = self._provider.get_tracer("specserve").start_span(
            name, parent, trace.SpanKind.SERVER
        )
        return span

    def close(self) -> None:
        if self._provider:
            self._provider.shutdown()


def traceparent_of(span: trace.Span) -> str:
    headers: dict[str, str] = {}
    if span is not trace.INVALID_SPAN:
        TraceContextTextMapPropagator().inject(headers, trace.set_span_in_context(span))
    return headers.get("traceparent", "")


def _open_provider(service: str) -> Any:
    # Slow to import, and seldom wanted.
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.resources import Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    name = os.environ.get("OTEL_SERVICE_NAME", service)
    provider = TracerProvider(resource=Resource.create({"service.name": name}))
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
    return provider
