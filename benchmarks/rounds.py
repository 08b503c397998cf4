"""The processor time of a round in each service, on models so tiny that little else counts.

On a GPU this Python is what a pass waits for, so it decides how far batching scales.
"""

import argparse
import asyncio
import json
import time

import psutil

from specserve.client import AsyncClient
from tests.soak import tiny_deployment

_ITEM = {"type": "object", "properties": {"name": {"type": "string"}}, "required": ["name"]}
ENDLESS = {"ignore_eos": True}
KINDS = {
    "plain": ENDLESS,
    "penalties": ENDLESS | {"repetition_penalty": 1.1, "frequency_penalty": 0.2},
    "schema": {"json_schema": {"type": "array", "items": _ITEM, "minItems": 50}},
    "logprobs": ENDLESS | {"logprobs": 5},
    "google": ENDLESS | {"rule": "google"},
    "planned": ENDLESS | {"gamma": None, "cache_prompt": False},  # or answers would be recalled
}


async def generate(address, streams, options, tokens):
    """The rounds and tokens of that many streams at once."""

    async def read(client, seed):
        request = {"token_ids": [5, 6, seed], "seed": seed, "max_tokens": tokens} | options
        last = [part async for part in client.stream(**request)][-1]
        return last.timings.rounds, last.usage.completion_tokens

    async with AsyncClient(address) as client:
        counts = await asyncio.gather(*(read(client, seed) for seed in range(streams)))
    return [*map(sum, zip(*counts, strict=True))]


def measure(address, services, streams, options):
    def seconds():
        return {name: sum(process.cpu_times()[:2]) for name, process in services.items()}

    for _ in range(2):  # until all of the cache has been touched
        asyncio.run(generate(address, streams, options, tokens=300))
    before, started, rounds, tokens = seconds(), time.perf_counter(), 0, 0
    while (elapsed := time.perf_counter() - started) < 3:
        more = asyncio.run(generate(address, streams, options, tokens=300))
        rounds, tokens = rounds + more[0], tokens + more[1]
    each = {name: round((now - before[name]) / rounds * 1e6) for name, now in seconds().items()}
    rates = {"rounds/s": round(rounds / elapsed), "tokens/s": round(tokens / elapsed)}
    return rates | {"microseconds": each}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--streams", type=int, nargs="+", default=[1, 32, 256])
    parser.add_argument("--gamma", type=int, nargs="+", default=[0, 3])
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=["plain"])
    arguments = parser.parse_args()
    with tiny_deployment(cache_gb=0.1) as (address, services):
        services |= {"client": psutil.Process()}
        for kind in arguments.kinds:
            for gamma in arguments.gamma:
                for streams in arguments.streams:
                    figures = measure(address, services, streams, {"gamma": gamma} | KINDS[kind])
                    title = f"{kind}, gamma {gamma}, {streams} streams:"
                    print(title, json.dumps(figures), flush=True)


if __name__ == "__main__":
    main()
