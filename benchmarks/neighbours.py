"""The gaps between one stream's messages, while another caller sends slow grammars."""

import asyncio
import json
import time

import numpy as np

from benchmarks import systems
from specserve.client import AsyncClient
from tests.support import hostile

NEIGHBOURS = {
    "none": [],
    "plain": [lambda _: {"ignore_eos": True}],
    "a recursive grammar": [hostile.recursive_grammar],
    "three huge schemas": [lambda n, k=k: hostile.huge_schema(3 * n + k) for k in range(3)],
}


async def measure(address, makers):
    async with AsyncClient(address) as client:
        tasks = [asyncio.create_task(hostile.keep_asking(client, make)) for make in makers]
        await asyncio.sleep(0.3)
        times = [time.perf_counter()]
        async for _ in client.stream("Once upon a time", max_tokens=300, ignore_eos=True, gamma=0):
            times.append(time.perf_counter())
        for task in tasks:
            task.cancel()
        await asyncio.sleep(3)  # so that the next case starts calmly
    first, *gaps = np.diff(times) * 1000
    figures = {"first token": first, "median": np.median(gaps), "p99": np.percentile(gaps, 99)}
    return {name: round(ms) for name, ms in (figures | {"longest": max(gaps)}).items()}


def main():
    with systems.specserve() as ours:
        ours.client.generate("the", regex="a")  # the first grammar indexes the vocabulary
        for name, makers in NEIGHBOURS.items():
            print(
                f"{name}, ms:", json.dumps(asyncio.run(measure(ours.address, makers))), flush=True
            )


if __name__ == "__main__":
    main()
