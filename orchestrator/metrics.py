"""The orchestrator's Prometheus metrics."""

import collections
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric
from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector

from specserve import v1
from specserve.protocol.proposals import Proposal
from specserve.rpc.metrics import SECONDS

_SIZES = (0, 1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 63)


class _Rounds(Collector):
    """A round adds 1 to a tally, and the metrics are worked out from that when they are scraped."""

    def __init__(self) -> None:
        # By the nodes verified, their depth, the draft tokens kept, and the tokens emitted.
        self.tally: collections.Counter[tuple[int, int, int, int]] = collections.Counter()

    def collect(self) -> Iterator[Metric]:
        tally = dict(self.tally).items()
        tokens = sum(key[3] * count for key, count in tally)
        yield CounterMetricFamily("specserve_output_tokens", "Tokens generated", tokens)
        for name, column, meaning in (("guessed", 1, "with"), ("accepted", 2, "that kept")):
            text = f"Rounds {meaning} a draft token at this depth"
            family = CounterMetricFamily(f"specserve_{name}", text, labels=["position"])
            for position in range(1, max((key[column] for key, _ in tally), default=0) + 1):
                family.add_metric(
                    [str(position)], sum(n for k, n in tally if k[column] >= position)
                )
            yield family
        bounds = [*((str(float(size)), size) for size in _SIZES), ("+Inf", _SIZES[-1])]
        yield HistogramMetricFamily(
            "specserve_gamma",
            "Draft tokens verified in a round",
            buckets=[(name, sum(n for k, n in tally if k[0] <= size)) for name, size in bounds],
            sum_value=sum(key[0] * count for key, count in tally),
        )


class Metrics:
    def __init__(self, registry: CollectorRegistry) -> None:
        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"specserve_{name}", meaning, labels, registry=registry)

        def histogram(name: str, meaning: str, buckets: tuple[float, ...]) -> Histogram:
            return Histogram(f"specserve_{name}", meaning, buckets=buckets, registry=registry)

        self.requests = counter("requests", "Requests ended", "outcome")
        self.failovers = counter("failovers", "Requests that a replica failed", "service")
        self.resends = counter("resends", "Sequences sent again to a replica that had lost them")
        self._http_responses = counter("http_responses", "HTTP responses begun", "status")
        self._prompt_tokens = counter("prompt_tokens", "Prompt tokens of finished requests")
        self._cached_tokens = counter("cached_tokens", "Those that the prefix cache had")
        self._rounds = _Rounds()
        registry.register(self._rounds)
        self._first_token = histogram("first_token_seconds", "Time to the first token", SECONDS)
        self._per_token = histogram(
            "token_seconds", "A request's mean time per later token", SECONDS
        )
        for service in ("draft", "target"):
            self.failovers.labels(service)

    def count_round(self, proposal: Proposal, kept: int, tokens: int) -> None:
        if proposal.tokens:
            self._rounds.tally[len(proposal.tokens), proposal.depth(), kept, tokens] += 1
        else:  # each step of plain decoding counts as one
            self._rounds.tally[0, 0, 0, 1] += tokens

    def count_http(self, status: int) -> None:
        self._http_responses.labels(int(status)).inc()

    def count_ending(self, last: v1.GenerateResponse) -> None:
        usage, timings = last.usage, last.timings
        self._prompt_tokens.inc(usage.prompt_tokens)
        self._cached_tokens.inc(usage.cached_tokens)
        if usage.completion_tokens:
            self._first_token.observe(timings.first_token_ms / 1000)
        if timings.tokens_per_second:
            self._per_token.observe(1 / timings.tokens_per_second)
