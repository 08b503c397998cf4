"""The orchestrator's Prometheus metrics."""

from prometheus_client import CollectorRegistry, Counter, Histogram

from specserve import v1
from specserve.protocol.tree import Tree
from specserve.rpc.metrics import SECONDS

_SIZES = (0, 1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 63)


class Metrics:
    def __init__(self, registry: CollectorRegistry) -> None:
        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"specserve_{name}", meaning, labels, registry=registry)

        def histogram(name: str, meaning: str, buckets: tuple[float, ...]) -> Histogram:
            return Histogram(f"specserve_{name}", meaning, buckets=buckets, registry=registry)

        self.requests = counter("requests", "Requests ended", "outcome")
        self.failovers = counter("failovers", "Calls that a replica failed", "service")
        self.resends = counter("resends", "Sequences sent again to a replica that had lost them")
        self._tokens = counter("output_tokens", "Tokens generated")
        self._guessed = counter("guessed", "Rounds with a guess at this depth", "position")
        self._accepted = counter("accepted", "Rounds that kept a guess at this depth", "position")
        self._gamma = histogram("gamma", "Guesses verified in a round", _SIZES)
        self._first_token = histogram("first_token_seconds", "Time to the first token", SECONDS)
        self._per_token = histogram(
            "token_seconds", "A request's mean time per later token", SECONDS
        )
        for service in ("draft", "target"):
            self.failovers.labels(service)

    def count_round(self, tree: Tree, kept: int, tokens: int) -> None:
        self._tokens.inc(tokens)
        self._gamma.observe(len(tree))
        for position in range(1, max(map(int.bit_count, tree.lineages), default=0) + 1):
            self._guessed.labels(position).inc()
            if position <= kept:
                self._accepted.labels(position).inc()

    def count_timings(self, timings: v1.Timings) -> None:
        self._first_token.observe(timings.first_token_ms / 1000)
        if timings.tokens_per_second:
            self._per_token.observe(1 / timings.tokens_per_second)
