"""Streams through 2 drafts, 2 targets and 2 orchestrators while replicas fail, and
then while the targets are replaced by those of another model.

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
from tests.support import tiny
from tests.support.processes import Network, wait_for_replicas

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

    async def become(self, model):
        """Drain, and come back at the same address as another model."""
        self._model = model
        await self.suffer("restart", 0)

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
        flags += ["--served-model-name", "chat"] * (self._service == "target")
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


async def read_stream(clients, seed, **changes):
    """The version that it reports, its text and its tokens."""
    parts = [part async for part in clients[seed % 2].stream(**request(seed) | changes)]
    (version,) = {part.system_fingerprint for part in parts}
    tokens = [token for part in parts for token in part.token_ids]
    return version, "".join(part.text for part in parts), tokens


async def read_calmly(clients, count):
    calm = []
    for start in range(0, count, 50):
        seeds = range(start, min(start + 50, count))
        calm += await asyncio.gather(*(read_stream(clients, seed, gamma=0) for seed in seeds))
    return calm


async def roll(targets, successor, clients, before):
    """Every stream must equal the calm text of the version that it reports."""

    async def replace():
        for target in targets:
            await target.become(successor)
            await asyncio.sleep(1.5)  # the orchestrators find it

    replacing, numbers, seen = asyncio.create_task(replace()), itertools.count(), []

    async def read():
        while not replacing.done():
            seed = next(numbers) % len(before)
            seen.append((seed, await read_stream(clients, seed)))

    await asyncio.gather(replacing, *(read() for _ in range(12)))
    after = await read_calmly(clients, len(before))
    assert all(
        old[0] != new[0] and old[2] != new[2] for old, new in zip(before, after, strict=True)
    )
    for seed, result in seen:
        assert result in (before[seed], after[seed]), f"stream {seed} is of neither version"
    return Counter(version for _, (version, _, _) in seen)


async def run(pools, fronts, successor, stream_count, fault_count):
    clients, faults = [AsyncClient(front, timeout=120) for front in fronts], Counter()
    calm = await read_calmly(clients, stream_count)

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
            assert await read_stream(clients, seed) == calm[seed], f"stream {seed} changed"
            checked.append(seed)

    await asyncio.gather(harming, *(read() for _ in range(12)))
    versions = await roll(pools[0], successor, clients, calm)
    await asyncio.sleep(4)  # a session whose Release was lost must expire
    assert all([await replica.is_empty() for pool in pools for replica in pool])
    return {"streams": len(checked), "faults": faults, "rolling_update": versions}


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
        successor = tiny.save_model(f"{folder}/next", seed=1)
        result = asyncio.run(run(pools, fronts, successor, arguments.streams, arguments.faults))
        for front in fronts:  # all were taken back
            wait_for_replicas(front, targets=2, drafts=2)
        print(json.dumps(result | {"failovers": failovers(9000) + failovers(9001)}))


if __name__ == "__main__":
    main()
