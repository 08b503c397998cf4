"""Many requests on tiny models, 256 at a time, a third of them cancelled: python -m tests.soak

In the last two fifths, another key does its worst. None of the first key's requests may fail.
"""

import argparse
import asyncio
import contextlib
import json
import random
import tempfile
from collections import Counter

import psutil

from specserve.client import AsyncClient
from specserve.errors import DeadlineExceeded
from tests.support import hostile, tiny
from tests.support.processes import Processes, wait_for_replicas

STREAMS = 256
KEYS = ("usual", "hostile")


async def load(address, seeds, is_beset):
    outcomes, seeds = Counter(), iter(seeds)

    async def read(client):
        for seed in seeds:
            rng, count = random.Random(seed), 0
            request = {"token_ids": rng.choices(range(320), k=rng.randint(1, 60)), "seed": seed}
            request |= {"max_tokens": 12, "ignore_eos": True, "gamma": 3}
            way = seed % 6  # 0: hang up after a message; 3: let a deadline pass
            stream = client.stream(**request, timeout=rng.uniform(0.001, 0.2) if way == 3 else 120)
            try:
                async for part in stream:
                    count += len(part.token_ids)
                    if way == 0:
                        break
                assert way == 0 or count == request["max_tokens"]
                outcomes["cancelled" if way == 0 else "finished"] += 1
            except DeadlineExceeded:
                assert way == 3
                outcomes["cancelled"] += 1
            await stream.aclose()

    neighbour = hostile.caller(address, KEYS[1]) if is_beset else contextlib.nullcontext()
    async with AsyncClient(address, api_key=KEYS[0]) as client, neighbour:
        await asyncio.gather(*(read(client) for _ in range(STREAMS)))
    return outcomes


@contextlib.contextmanager
def tiny_deployment(cache_gb, models="specserve_cli", target_flags=(), keys=()):
    """The orchestrator's address, and the process of each service.

    `models` is the module that runs the draft and the target.
    """
    with tempfile.TemporaryDirectory() as folder, Processes() as processes:
        names, running = ("target", "draft", "orchestrator"), {}
        sockets = {name: f"unix:{folder}/{name}.socket" for name in names}
        engine = ["--threads", 1, "--cache-gb", cache_gb, "--device", "cpu"]
        flags = {
            "target": ["--model", tiny.save_model(f"{folder}/t"), *engine, *target_flags],
            "draft": ["--model", tiny.save_model(f"{folder}/d", noise=0.1), *engine],
            "orchestrator": ["--targets", sockets["target"], "--drafts", sockets["draft"]],
        }
        for name, socket in sockets.items():
            options = ["--host", socket, "--log-level", "warning"]
            if name == "orchestrator":
                process = processes.start(name, *flags[name], *options, "--api-key", ",".join(keys))
            else:
                process = processes.start(name, *flags[name], *options, module=models)
            running[name] = psutil.Process(process.pid)
        wait_for_replicas(sockets["orchestrator"], targets=1, drafts=1, api_key=(*keys, None)[0])
        yield sockets["orchestrator"], running


def soak(requests):
    with tiny_deployment(cache_gb=0.02, keys=KEYS) as (address, running):
        outcomes, megabytes = Counter(), {name: [] for name in running}
        for part in range(5):
            outcomes += asyncio.run(load(address, range(part, requests, 5), is_beset=part > 2))
            for name, process in running.items():
                megabytes[name].append(process.memory_info().rss // 2**20)
    return {"outcomes": outcomes, "megabytes": megabytes}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=10_000)
    print(json.dumps(soak(parser.parse_args().requests)))
