"""What the loops of one orchestrator share."""

import logging
from dataclasses import dataclass
from typing import Any

from orchestrator.fleet.fleet import Fleet
from orchestrator.fleet.replica import Replica
from orchestrator.metrics import Metrics
from orchestrator.profiling import Trace
from specserve.errors import SpecserveError
from specserve.rpc import logs

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Surroundings:
    fleet: Fleet
    metrics: Metrics
    trace: Trace

    def report_failure(self, replica: Replica[Any], error: SpecserveError, requests: int) -> None:
        log.warning(
            "%s failed", replica, extra=logs.fields(code=error.code.name, requests=requests)
        )
        self.metrics.failovers.labels(replica.service.lower()).inc(requests)
