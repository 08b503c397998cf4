"""How busy the services keep a target's device, with the times of `simulated_device.py`."""

import argparse
import asyncio
import json
import time
import urllib.request

from prometheus_client.parser import text_string_to_metric_families

from specserve.client import AsyncClient
from tests.soak import tiny_deployment
from tests.support.processes import free_port


def busy_seconds(port):
    with urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics") as page:
        families = text_string_to_metric_families(page.read().decode())
    return next(f.samples[0].value for f in families if f.name == "specserve_busy_seconds")


async def measure(address, port, streams, gamma, seconds=8):
    tokens = 0

    async def keep_asking(client, seed):
        nonlocal tokens
        request = {"token_ids": [5, 6, seed], "seed": seed, "gamma": gamma, "ignore_eos": True}
        request |= {"cache_prompt": False}  # or the draft would recall the last answer
        while True:
            async for part in client.stream(**request, max_tokens=200 + seed % 100):
                tokens += len(part.token_ids)

    async with AsyncClient(address) as client:
        tasks = [asyncio.create_task(keep_asking(client, seed)) for seed in range(streams)]
        await asyncio.sleep(2)
        before, started, tokens = busy_seconds(port), time.perf_counter(), 0
        await asyncio.sleep(seconds)
        busy, elapsed, count = busy_seconds(port) - before, time.perf_counter() - started, tokens
        for task in tasks:
            task.cancel()
    return {"busy": round(busy / elapsed, 3), "tokens/s": round(count / elapsed)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--streams", type=int, nargs="+", default=[64])
    arguments, port = parser.parse_args(), free_port()
    deployment = tiny_deployment(0.1, "benchmarks.simulated_device", ["--metrics-port", port])
    with deployment as (address, _):
        for streams in arguments.streams:
            for gamma in (3, None, 0):
                figures = asyncio.run(measure(address, port, streams, gamma))
                print(f"gamma {gamma}, {streams} streams:", json.dumps(figures), flush=True)


if __name__ == "__main__":
    main()
