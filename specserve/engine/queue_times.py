"""Measures how long each session waits, from its opening to its first rows in a pass."""

import time

import numpy as np
from prometheus_client import CollectorRegistry, Histogram

from specserve import v1
from specserve.engine.sessions import Sessions
from specserve.rpc.metrics import SECONDS


class QueueTimes:
    def __init__(self, sessions: Sessions, registry: CollectorRegistry) -> None:
        meaning = "A session's wait for cache and for its first rows"
        self._times = Histogram(
            "specserve_queue_seconds", meaning, buckets=SECONDS, registry=registry
        )
        self._since: dict[int, float] = {}
        sessions.on_open.append(self._join)
        sessions.on_release.append(self._leave)

    def serve(self, slots: np.ndarray) -> None:
        if self._since:
            for slot in self._since.keys() & slots.tolist():
                self._times.observe(time.monotonic() - self._since.pop(slot))

    def _join(self, slot: int, opening: v1.Opening) -> None:
        self._since[slot] = time.monotonic()

    def _leave(self, slot: int) -> None:
        self._since.pop(slot, None)
