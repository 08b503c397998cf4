"""Fills Numba's cache, with a process for each half of the work."""

import asyncio
from concurrent.futures import ProcessPoolExecutor

from prometheus_client import CollectorRegistry

import draft_service.main
from specserve.engine.settings import LOOKUP, ModelSettings


def compile_passes():
    from specserve.engine.devices import open_device

    open_device("cpu")


def compile_trees():
    async def start():
        draft_service.main.build(ModelSettings(LOOKUP), CollectorRegistry()).close()

    asyncio.run(start())


if __name__ == "__main__":
    with ProcessPoolExecutor() as pool:
        for work in [pool.submit(compile_passes), pool.submit(compile_trees)]:
            work.result()
