"""Requests that are within every limit, and as costly to their neighbours as can be."""

import asyncio
import contextlib
import itertools
import json

import grpc

from specserve import v1
from specserve.client import AsyncClient
from specserve.errors import SpecserveError
from specserve.rpc.security import bearer


def recursive_grammar(number):
    """Arrays in arrays, each of which could be any of many, so that each mask is slow.

    Every other one takes far longer still, and then fails for its size.
    """
    ways = 500 + number if number % 2 else 100
    inner = {"$ref": "#/$defs/a"}
    arrays = [
        {"type": "array", "items": inner, "minItems": 1, "maxItems": n + 1} for n in range(ways)
    ]
    definitions = {"a": {"anyOf": [*arrays, {"type": "null"}]}}
    return {"json_schema": {"$defs": definitions, "type": "array", "items": inner, "minItems": 20}}


def huge_schema(number, keys=5000):
    """Each number's is new to every cache."""
    properties = {f"k{number}_{key}": {"type": "integer"} for key in range(keys)}
    return {"json_schema": json.dumps({"type": "object", "properties": properties})}


async def keep_asking(client, make_request):
    for number in itertools.count():
        try:
            await client.generate("the", max_tokens=40, **make_request(number))
        except SpecserveError:
            await asyncio.sleep(0.1)


@contextlib.asynccontextmanager
async def caller(address, key, stalled_streams=1024):
    """It opens streams that it never reads, and keeps sending slow grammars."""
    small_window = [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 256)]
    request = v1.GenerateRequest(token_ids=[5] * 20, ignore_eos=True, logprobs=20)
    async with (
        grpc.aio.insecure_channel(address, small_window) as channel,
        AsyncClient(address, api_key=key) as client,
    ):
        makers = (recursive_grammar, huge_schema)
        tasks = [asyncio.create_task(keep_asking(client, make)) for make in makers]
        stub = v1.OrchestratorStub(channel)
        calls = [stub.GenerateStream(request, metadata=bearer(key)) for _ in range(stalled_streams)]
        yield
        for each in (*tasks, *calls):
            each.cancel()
        await asyncio.wait(tasks)
        await asyncio.sleep(0.2)  # so that gRPC hears of those while its event loop lives
