"""Streams through 2 drafts, 2 targets and 2 orchestrators while replicas fail.

unshare --map-root-user --net python -m tests.chaos --streams 1000 --faults 50
"""

import argparse
import asyncio
import itertools
import json
import random
import signal
import tempfile
import urllib.request
from collections import Counter

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from specserve import v1
from specserve.client import AsyncClient
from specserve.rpc.channel import REPLICA_OPTIONS
from tests import tiny
from tests.processes import Network, wait_for_replicas

TOKEN, PORT = "between-services", 50052
FAULTS = ("kill", "partition", "freeze", "restart")


class Replica:
    def __init__(self, network, service, model):
        self._network, self._service, self._model = network, service, model
        self._host = network.host()
        self.address = f"{self._host.address}:{PORT}"
        self._start()

    async def suffer(self, fault, seconds):
        if fault == "partition":
            self._host.cut_off()
            await asyncio.sleep(seconds)
            self._host.connect()
        elif fault == "freeze":
            self._process.send_signal(signal.SIGSTOP)
            await asyncio.sleep(seconds)
            self._process.send_signal(signal.SIGCONT)
        else:
            self._process.send_signal(signal.SIGKILL if fault == "kill" else signal.SIGTERM)
            status = await asyncio.to_thread(self._process.wait)
            assert fault == "kill" or status == 0
            self._start()
        async with grpc.aio.insecure_channel(self.address, REPLICA_OPTIONS) as channel:
            await health_pb2_grpc.HealthStub(channel).Check(
                health_pb2.HealthCheckRequest(), wait_for_ready=True, timeout=120
            )

    async def is_empty(self):
        async with grpc.aio.insecure_channel(self.address, REPLICA_OPTIONS) as channel:
            stub = getattr(v1, f"{self._service.title()}Stub")(channel)
            info = await stub.Info(
                v1.ModelInfoRequest(), metadata=[("authorization", f"Bearer {TOKEN}")]
            )
        return info.sessions == info.cache_tokens_used == 0

    def _start(self):
        flags = [
            "--host",
            self._host.address,
            "--port",
            PORT,
            "--service-token",
            TOKEN,
            "--threads",
            1,
        ]
        flags += ["--session-ttl", 3, "--cache-gb", 0.05, "--log-level", "error", "--device", "cpu"]
        self._process = self._network.start(
            self._service, "--model", self._model, *flags, prefix=self._host.prefix
        )


def request(seed):
    rng = random.Random(seed)
    return {
        "token_ids": rng.choices(range(2, 320), k=rng.randint(1, 150)),
        "max_tokens": rng.randint(20, 80),
        "temperature": rng.choice([0, 0.7, 1]),
        "repetition_penalty": rng.choice([1, 1, 1.2]),
        "gamma": rng.choice([None, 2, 5]),
        "ignore_eos": True,
        "seed": seed,
    }


async def run(pools, fronts, stream_count, fault_count):
    clients, faults = [AsyncClient(front, timeout=120) for front in fronts], Counter()

    async def stream(seed, **changes):
        parts = [part async for part in clients[seed % 2].stream(**request(seed) | changes)]
        return "".join(part.text for part in parts), [t for part in parts for t in part.token_ids]

    calm = []
    for start in range(0, stream_count, 50):
        seeds = range(start, min(start + 50, stream_count))
        calm += await asyncio.gather(*(stream(seed, gamma=0) for seed in seeds))

    async def harm(pool, rng):
        for index in range(-(-fault_count // 2)):
            fault = FAULTS[index % 4]
            await asyncio.sleep(1.5)  # the last victim gets streams again
            await rng.choice(pool).suffer(
                fault, seconds=rng.choice([1, 8])
            )  # 8 is long enough to be noticed
            faults[fault] += 1

    harming = asyncio.gather(*(harm(pool, random.Random(seed)) for seed, pool in enumerate(pools)))
    numbers, checked = itertools.count(), []

    async def read():
        while (number := next(numbers)) < stream_count or not harming.done():
            seed = number % stream_count
            assert await stream(seed) == calm[seed], f"stream {seed} changed"
            checked.append(seed)

    await asyncio.gather(harming, *(read() for _ in range(12)))
    await asyncio.sleep(4)  # a session whose Release was lost must expire
    assert all([await replica.is_empty() for pool in pools for replica in pool])
    return {"streams": len(checked), "faults": faults}


def failovers(port):
    with urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics") as response:
        lines = [
            line.decode().split()
            for line in response
            if line.startswith(b"specserve_failovers_total")
        ]
    return Counter({name.split('"')[1]: int(float(value)) for name, value in lines})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--streams", type=int, default=1000)
    parser.add_argument("--faults", type=int, default=50)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, Network() as network:
        models = {
            "target": tiny.save_model(f"{folder}/t"),
            "draft": tiny.save_model(f"{folder}/d", noise=0.1),
        }
        pools = [[Replica(network, *entry) for _ in range(2)] for entry in models.items()]
        targets, drafts = (",".join(replica.address for replica in pool) for pool in pools)
        fronts = [f"127.0.0.1:{50060 + index}" for index in range(2)]
        for index in range(2):
            ports = ["--port", 50060 + index, "--http-port", 0, "--metrics-port", 9000 + index]
            flags = ["--service-token", TOKEN, "--log-level", "error"]
            network.start("orchestrator", "--targets", targets, "--drafts", drafts, *ports, *flags)
        for front in fronts:
            wait_for_replicas(front, targets=2, drafts=2)
        result = asyncio.run(run(pools, fronts, arguments.streams, arguments.faults))
        for front in fronts:  # all were taken back
            wait_for_replicas(front, targets=2, drafts=2)
        print(json.dumps(result | {"failovers": failovers(9000) + failovers(9001)}))


if __name__ == "__main__":
    main()
