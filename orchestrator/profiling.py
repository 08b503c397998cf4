"""Writes all three services' rounds on one timeline, for Perfetto or chrome://tracing.

A replica's passes are placed by the times in its answers, so no clocks need to agree.
"""

import asyncio
import json
import time
from pathlib import Path
from typing import Any

from orchestrator.fleet.replica import Replica
from orchestrator.fleet.sessions import Answer
from specserve.errors import SetupError
from specserve.rpc.logs import startup

_MOST_BYTES = 2**27


class Trace:
    def __init__(self, file: Path | None) -> None:
        self._origin = time.perf_counter()
        self._processes: dict[str, int] = {}
        self._lanes: list[Any] = []  # the task that last used each row of the orchestrator's
        try:
            self._file = file.open("wb", buffering=0) if file else None
        except OSError as error:
            raise SetupError(f"cannot write the trace to {file}: {error.strerror}") from None
        if self._file:
            self._file.write(b"[]")

    def span(self, name: str, started: float, requests: int) -> None:
        """The orchestrator's own work, until now."""
        if self._file:
            ms = (time.perf_counter() - started) * 1000
            self._add("orchestrator", self._lane(), name, started, ms, requests=requests)

    def call(self, replica: Replica[Any], answer: Answer, requests: int) -> None:
        if not self._file:
            return
        outcome, lane = answer.response.outcome, self._lane()
        name = "VerifyBatch" if replica.service == "Target" else "ProposeBatch"
        self._add("orchestrator", lane, name, answer.started, answer.call_ms, requests=requests)
        arrived = answer.started + answer.trip_ms / 2000
        self._add(str(replica), lane, name, arrived, outcome.total_ms, requests=requests)
        for report in answer.passes:
            start, kind = (
                arrived + report.start_ms / 1000,
                "prefill" if report.prefill_rows else "decode",
            )
            self._add(str(replica), lane, kind, start, report.model_ms, rows=report.rows)
            self._add(
                str(replica), lane, "sample", start + report.model_ms / 1000, report.sampling_ms
            )

    def close(self) -> None:
        if self._file:
            self._file.close()
            self._file = None

    def _lane(self) -> int:
        """Calls that overlap must be on different rows."""
        if (task := asyncio.current_task()) not in self._lanes:
            free = (row for row, other in enumerate(self._lanes) if other.done())
            row = next(free, len(self._lanes))
            self._lanes[row : row + 1] = [task]
        return self._lanes.index(task)

    def _add(
        self, process: str, lane: int, name: str, start: float, ms: float, **details: int
    ) -> None:
        if process not in self._processes:
            pid = self._processes[process] = len(self._processes)
            self._write({"ph": "M", "pid": pid, "name": "process_name", "args": {"name": process}})
        times = {"ts": round((start - self._origin) * 1e6, 1), "dur": round(ms * 1000, 1)}
        where = {"pid": self._processes[process], "tid": lane}
        self._write({"ph": "X", "name": name, **where, **times, "args": details})

    def _write(self, event: dict[str, Any]) -> None:
        """The file is whole JSON after each event, however the process ends."""
        if self._file:
            end = self._file.seek(-1, 2)
            self._file.write(f"{',' if end > 1 else ''}\n{json.dumps(event)}]".encode())
            if end > _MOST_BYTES:
                startup.info("the trace has reached %d MB, and ends here", _MOST_BYTES >> 20)
                self.close()
