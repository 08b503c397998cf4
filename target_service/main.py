"""Runs a target replica."""

from prometheus_client import CollectorRegistry

from specserve.engine import checkpoint
from specserve.engine.settings import ModelSettings
from specserve.rpc.replica import ReplicaService, run_replica
from specserve.rpc.server import Listening
from specserve.v1 import target_pb2

DESCRIPTOR = target_pb2.DESCRIPTOR.services_by_name["Target"]


def build(settings: ModelSettings, registry: CollectorRegistry) -> ReplicaService:
    found = checkpoint.find(settings)  # while torch is imported
    from target_service.service import TargetService  # slow: let a busy port be reported first

    return TargetService(settings, found, registry)


async def run(settings: ModelSettings, listening: Listening) -> None:
    await run_replica(DESCRIPTOR, listening, lambda registry: build(settings, registry))
