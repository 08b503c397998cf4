"""Runs a draft replica."""

from prometheus_client import CollectorRegistry

from draft_service.lookup_service import LOOKUP, LookupService
from specserve.engine import checkpoint
from specserve.engine.settings import ModelSettings
from specserve.rpc.replica import ReplicaService, run_replica
from specserve.rpc.server import Listening
from specserve.v1 import draft_pb2

DESCRIPTOR = draft_pb2.DESCRIPTOR.services_by_name["Draft"]


def build(settings: ModelSettings, registry: CollectorRegistry) -> ReplicaService:
    if settings.model == LOOKUP:
        return LookupService(settings.session_ttl, registry)
    found = checkpoint.find(settings)  # while torch is imported
    from draft_service.model_service import DraftModelService  # lookup needs no torch

    return DraftModelService(settings, found, registry)


async def run(settings: ModelSettings, listening: Listening) -> None:
    await run_replica(DESCRIPTOR, listening, lambda registry: build(settings, registry))
