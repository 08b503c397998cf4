"""Helpers for Prometheus metrics. Each server has a registry of its own."""

from collections.abc import Callable

from prometheus_client import CollectorRegistry, Gauge, Metric
from prometheus_client.core import CounterMetricFamily
from prometheus_client.registry import Collector

SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)


def watch(registry: CollectorRegistry, name: str, meaning: str, read: Callable[[], float]) -> None:
    """A gauge that is read when scraped, and so costs a request nothing."""
    Gauge(f"specserve_{name}", meaning, registry=registry).set_function(read)


def total(registry: CollectorRegistry, name: str, meaning: str, read: Callable[[], float]) -> None:
    """The same for a counter."""

    class Total(Collector):
        def collect(self) -> list[Metric]:
            return [CounterMetricFamily(f"specserve_{name}", meaning, read())]

    registry.register(Total())
