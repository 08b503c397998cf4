"""The batches that a replica serves together, as one."""

import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from specserve import v1
from specserve.errors import SpecserveError

Key = tuple[Hashable, int]  # a session's owner, and its number there


@dataclass(eq=False)
class Call:
    """A batch, or else a command, that waits for the engine."""

    owner: Hashable  # a stream of batches, or the session id of a call that came alone
    keys: list[Key]  # of its entries
    reply: Callable[[Any], None]  # called in the event loop
    request: Any = None
    releases: list[Key] = field(default_factory=list)
    command: Callable[[], object] | None = None
    arrived: float = field(default_factory=time.perf_counter)
    entries: slice = field(default_factory=lambda: slice(0))  # its part of the job


class Job:
    def __init__(self, calls: list[Call], is_trial: bool = False) -> None:
        self.calls, self.size, self.is_trial = calls, 0, is_trial
        for call in calls:
            call.entries = slice(self.size, self.size + len(call.keys))
            self.size = call.entries.stop
        self.slots = np.empty(self.size, np.int64)  # of its sessions; -1 once one has dropped out
        self.deferred: list[int] = []
        self.failures: dict[int, SpecserveError] = {}
        self.passes: list[tuple[float, v1.Pass]] = []  # each with the time that it began

    def column(self, read: Callable[[Any], Any]) -> np.ndarray:
        """A repeated field of integers, from all the requests."""
        values: list[int] = []
        for call in self.calls:
            values += read(call.request)[:]
        return np.array(values, np.int64)

    def fail(self, entry: int, error: SpecserveError) -> None:
        self.failures.setdefault(entry, error)
        self.slots[entry] = -1

    def defer(self, entries: list[int]) -> None:
        self.deferred += entries
        self.slots[entries] = -1

    def report(self, call: Call, out: v1.Outcome) -> None:
        start, stop = call.entries.start, call.entries.stop
        out.id = call.request.batch.id
        if self.deferred:
            own = (e for e in self.deferred if start <= e < stop and e not in self.failures)
            out.deferred.extend([entry - start for entry in own])
        for entry, error in self.failures.items():
            if start <= entry < stop:
                out.failures.append(error.as_failure(entry - start))
        for began, report in self.passes:
            report.start_ms = (began - call.arrived) * 1000
            out.passes.append(report)
        out.total_ms = (time.perf_counter() - call.arrived) * 1000
