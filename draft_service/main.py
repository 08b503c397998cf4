"""Runs a draft replica."""

from prometheus_client import CollectorRegistry

from specserve.engine import checkpoint
from specserve.engine.settings import LOOKUP, ModelSettings
from specserve.rpc.replica import ReplicaService, run_replica
from specserve.rpc.server import Listening
from specserve.v1 import draft_pb2

DESCRIPTOR = draft_pb2.DESCRIPTOR.services_by_name["Draft"]


def build(settings: ModelSettings, registry: CollectorRegistry) -> ReplicaService:
    found = None if settings.model == LOOKUP else checkpoint.find(settings)  # during the imports
    from draft_service.service import DraftService  # slow: let a busy port be reported first

    if found is None:
        from draft_service.proposers.lookup import LookupProposer

        return DraftService(LookupProposer(), settings.session_ttl, registry)
    from draft_service.proposers import kinds  # lookup needs no torch

    return DraftService(kinds.load(settings, found, registry), settings.session_ttl, registry)


async def run(settings: ModelSettings, listening: Listening) -> None:
    await run_replica(DESCRIPTOR, listening, lambda registry: build(settings, registry))
