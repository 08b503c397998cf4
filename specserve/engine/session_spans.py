"""A span for each session, from its opening to its release, under its request's span."""

from opentelemetry.trace import Span

from specserve import v1
from specserve.engine.sessions import Sessions
from specserve.rpc.tracing import Tracer


class SessionSpans:
    def __init__(self, sessions: Sessions, role: str) -> None:
        self._records, self._role, self._tracer = sessions.records, role, Tracer(role)
        self._open: dict[int, Span] = {}
        if self._tracer.is_on:
            sessions.on_open.append(self._start)
            sessions.on_release.insert(0, self._end)  # while its record is whole

    def close(self) -> None:
        self._tracer.close()

    def _start(self, slot: int, opening: v1.Opening) -> None:
        if opening.traceparent:
            self._open[slot] = self._tracer.start(f"{self._role} session", opening.traceparent)

    def _end(self, slot: int) -> None:
        if span := self._open.pop(slot, None):
            span.set_attribute("specserve.tokens", int(self._records["length"][slot]))
            span.set_attribute("specserve.cached_tokens", int(self._records["reused"][slot]))
            span.end()
