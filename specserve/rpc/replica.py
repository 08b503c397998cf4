"""The life of a draft or target process."""

import threading
from collections.abc import Callable
from typing import Protocol

from google.protobuf.descriptor import ServiceDescriptor
from prometheus_client import CollectorRegistry
from tqdm import tqdm

from specserve.rpc.server import Listening, Server, termination, tuning_interpreter


class ReplicaService(Protocol):
    @property
    def session_count(self) -> int: ...

    def close(self) -> None: ...


async def run_replica(
    descriptor: ServiceDescriptor,
    listening: Listening,
    build: Callable[[CollectorRegistry], ReplicaService],
) -> None:
    tqdm.set_lock(threading.RLock())  # its own is a named semaphore, which a quick exit would leak
    server = Server(descriptor, listening, key_flag="--service-token")
    with tuning_interpreter():
        service = build(server.registry)
    await server.start(service)
    await termination()
    await server.drain(lambda: service.session_count)
    await server.stop()
    service.close()
