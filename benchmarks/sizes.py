"""What large requests cost: at ten times the usual size, and past each limit.

The models are tiny, with a real tokenizer and a context of 131,072, so that the figures show the
serving code. Each service may take MEMORY_CAP more than it had at rest, and each call TIME_CAP.
"""

import argparse
import asyncio
import contextlib
import itertools
import json
import random
import resource
import tempfile
import time
from collections import Counter
from pathlib import Path

import grpc
import psutil

from benchmarks import systems
from benchmarks.workload import tokenizer
from specserve.client import AsyncClient
from specserve.options import build_request
from tests.support import tiny
from tests.support.processes import wait_for_replicas

MEMORY_CAP, TIME_CAP = 2**30, 120
WORDS = ["river", "stone", "quickly", "über", "日本", "42", ",", ".", "the", "of", "running"]
FIXED = {"ignore_eos": True, "seed": 1}


def text(words):
    return " ".join(random.choices(WORDS, k=words))


def turns(count, words):
    roles = itertools.cycle(["user", "assistant"])
    return [{"role": next(roles), "content": text(words)} for _ in range(count)]


def record(fields):
    properties = {f"field_{i}": {"enum": [f"a{i}", f"b{i}", i]} for i in range(fields)}
    return {"type": "object", "properties": properties, "required": [*properties]}


def doubling(depth):
    """A short schema that takes 2 ** depth steps to write out."""
    names = {
        f"d{i}": {"allOf": [{"anyOf": [{"$ref": f"#/$defs/d{i + 1}"}] * 2}] * 2}
        for i in range(depth)
    }
    return {"$defs": names | {f"d{depth}": record(2)}, "$ref": "#/$defs/d0"}


def short(**options):
    return {"prompt": text(20), "max_tokens": 200, "seed": 1} | options


def never_a_character():
    return {tokenizer().convert_tokens_to_ids("ã"): 100}  # the first byte of three


# name: (the usual size, the requests that are sent at once for a size)
SCALED = {
    "prompt words": (1500, lambda n: [short(prompt=text(n), **FIXED)]),
    "messages": (30, lambda n: [short(prompt=None, messages=turns(n, 30), **FIXED)]),
    "output tokens": (500, lambda n: [short(max_tokens=n, **FIXED)]),
    "output with logprobs": (500, lambda n: [short(max_tokens=n, logprobs=20, **FIXED)]),
    "output of broken characters": (
        500,
        lambda n: [short(max_tokens=n, logit_bias=never_a_character(), **FIXED)],
    ),
    "output with penalties": (
        500,
        lambda n: [short(max_tokens=n, repetition_penalty=1.1, gamma=4, **FIXED)],
    ),
    "stop strings": (6, lambda n: [short(stop=[f" {i} {text(9)}" for i in range(n)], **FIXED)]),
    "logit biases": (300, lambda n: [short(logit_bias=dict.fromkeys(range(n), -1), **FIXED)]),
    "schema fields": (200, lambda n: [short(json_schema=record(n))]),
    "choices": (1000, lambda n: [short(choices=[f"{i} {text(2)}" for i in range(n)])]),
    "regex repeats": (
        99,
        lambda n: [short(regex=f"((a{{1,{n}}}b?){{1,{n}}}c?){{1,{n}}}[ab]*a.{{99}}")],
    ),
    "gamma": (3, lambda n: [short(gamma=n, **FIXED)]),
    "streams": (100, lambda n: [short(max_tokens=20, **FIXED) for _ in range(n)]),
}
TOO_LARGE = {
    "request bytes": lambda: [short(prompt="a" * 20 * 2**20)],
    "prompt of words": lambda: [short(prompt=text(1_800_000))],
    "prompt of one word": lambda: [short(prompt="ab" * 5_000_000)],
    "prompts, 16 at once": lambda: [short(prompt=text(1_000_000))] * 16,
    "prompts just over, 64 at once": lambda: [short(prompt="7" * 2**17)] * 64,
    "prompt of blanks just over": lambda: [short(prompt=" " * 1_900_000 + "7" * 110_000)],
    "token ids": lambda: [short(prompt=None, token_ids=[5] * 5_000_000)],
    "messages": lambda: [short(prompt=None, messages=turns(400_000, 0))],
    "long messages": lambda: [short(prompt=None, messages=turns(9000, 150))],
    "stop strings": lambda: [short(stop=["a"] * 2_000_000)],
    "logit biases": lambda: [short(logit_bias=dict.fromkeys(range(1_000_000), 1))],
    "schema bytes": lambda: [short(json_schema=record(100_000))],
    "schema depth": lambda: [short(json_schema='{"items":' * 5000 + "{}" + "}" * 5000)],
    "schema that doubles": lambda: [short(json_schema=doubling(40))],
    "gamma": lambda: [short(gamma=2**31)],
    "streams": lambda: [short(max_tokens=20, **FIXED) for _ in range(2000)],
}


def as_http(options):
    body = {name: value for name, value in options.items() if value is not None}
    for ours, theirs in (("json_schema", "json"), ("regex", "regex"), ("choices", "choice")):
        if ours in body:
            body["structured_outputs"] = {theirs: body.pop(ours)}
    if "token_ids" in body:
        body["prompt"] = body.pop("token_ids")
    return "/v1/chat/completions" if "messages" in body else "/v1/completions", json.dumps(body)


def megabytes(process, field):
    status = Path(f"/proc/{process.pid}/status").read_text().split()
    return int(status[status.index(f"{field}:") + 1]) // 1024


class Deployment(contextlib.ExitStack):
    def __init__(self, draft):
        super().__init__()
        folder = self.enter_context(tempfile.TemporaryDirectory())
        shape = {"tokenizer": tokenizer().backend_tokenizer, "max_position_embeddings": 2**17}
        shape |= {"vocab_size": len(tokenizer()), "hidden_size": 32, "num_hidden_layers": 1}
        models = [tiny.save_model(f"{folder}/{noise}", noise=noise, **shape) for noise in (0, 0.05)]
        for model in models:
            tokenizer().save_pretrained(model)
        port, self.http_port = systems.free_port(), systems.free_port()
        flags = ["--target", models[0], "--draft", draft or models[1], "--threads", 1]
        flags += ["--port", port, "--http-port", self.http_port]
        parent = psutil.Process(self.enter_context(systems.specserve_process("up", *flags)).pid)
        self.address = f"127.0.0.1:{port}"
        wait_for_replicas(self.address, targets=1, drafts=1)
        self.services = {child.cmdline()[-1]: child for child in parent.children()}
        asyncio.run(self.measure("gRPC", [short(regex="a", logprobs=1, gamma=2)]))
        for service in self.services.values():
            cap = megabytes(service, "VmData") * 2**20 + MEMORY_CAP
            service.rlimit(resource.RLIMIT_DATA, (cap, cap))

    async def measure(self, interface, requests):
        async with AsyncClient(self.address) as client, self._sender(interface) as (encode, send):
            payloads, waits = [encode(options) for options in requests], [0.0]
            for service in self.services.values():
                Path(f"/proc/{service.pid}/clear_refs").write_text("5")  # forget the peak
            before = {name: megabytes(process, "VmRSS") for name, process in self.services.items()}
            neighbour = asyncio.create_task(self._keep_asking(client, waits))
            started = time.perf_counter()
            outcomes = Counter(await asyncio.gather(*map(send, payloads)))
            seconds = time.perf_counter() - started
            await asyncio.sleep(0.1)
            neighbour.cancel()
        peaks = {name: megabytes(p, "VmHWM") - before[name] for name, p in self.services.items()}
        return {"s": round(seconds, 2), "MB": peaks, "neighbour s": round(max(waits), 2)} | outcomes

    async def _keep_asking(self, client, waits):
        while True:
            started = time.perf_counter()
            with contextlib.suppress(Exception):  # it may be the one request too many
                await client.generate("Hello", max_tokens=1, gamma=0)
            waits.append(time.perf_counter() - started)
            await asyncio.sleep(0.02)

    @contextlib.asynccontextmanager
    async def _sender(self, interface):
        async def by_grpc(data):
            call = channel.unary_unary("/specserve.v1.Orchestrator/Generate")
            try:
                await call(data, timeout=TIME_CAP)
            except grpc.aio.AioRpcError as error:
                return error.code().name
            return "OK"

        async def by_http(payload):
            path, body = payload
            reader, writer = await asyncio.open_connection("127.0.0.1", self.http_port)
            head = f"POST {path} HTTP/1.0\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n"
            writer.write(head.encode() + body.encode())
            with contextlib.closing(writer):
                return (await asyncio.wait_for(reader.readline(), TIME_CAP)).split()[1].decode()

        unlimited = [("grpc.max_receive_message_length", -1)]
        async with grpc.aio.insecure_channel(self.address, unlimited) as channel:
            if interface == "gRPC":
                yield lambda options: build_request(**options).SerializeToString(), by_grpc
            else:
                yield as_http, by_http


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="Run the cases whose line contains this.")
    parser.add_argument("--draft", choices=["lookup"], help="Default: a tiny model.")
    arguments = parser.parse_args()
    cases = {
        f"{name} {size}": lambda build=build, size=size: build(size)
        for name, (usual, build) in SCALED.items()
        for size in (usual, 10 * usual)
    }
    cases |= {f"too large: {name}": build for name, build in TOO_LARGE.items()}
    random.seed(0)
    resource.setrlimit(resource.RLIMIT_NOFILE, [resource.getrlimit(resource.RLIMIT_NOFILE)[1]] * 2)
    with Deployment(arguments.draft) as deployment:
        for (name, build), interface in itertools.product(cases.items(), ["gRPC", "HTTP"]):
            if arguments.only in (line := f"{name}, {interface}:"):
                figures = asyncio.run(deployment.measure(interface, build()))
                print(line, json.dumps(figures), flush=True)


if __name__ == "__main__":
    main()
