"""The systems under test. Each is a context that gives `run(prompt, **options) -> Timed`."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import threading
import time
import urllib.request
from queue import SimpleQueue

import psutil

from specserve.client import Client
from specserve.engine.kernels.cpu.machine import HAS_BF16_DOT
from specserve_cli.flags import DEFAULT_DRAFT, DEFAULT_TARGET
from specserve_cli.measure import time_request, time_stream
from tests.support.processes import free_port

CORES = len(os.sched_getaffinity(0))


@contextlib.contextmanager
def process(*command, core=None, quiet=False):
    pinning = [] if core is None else ["taskset", "-c", str(core)]
    output = subprocess.DEVNULL if quiet else None
    child = subprocess.Popen([*pinning, *map(str, command)], stdout=output, stderr=output)
    try:
        yield child
    finally:
        child.kill()
        child.wait()


def specserve_process(*arguments, core=None):
    command = [sys.executable, "-m", "specserve_cli", *arguments, "--log-level", "warning"]
    return process(*command, core=core)


def wait_for_health(port, child):
    while child.poll() is None:
        with (
            contextlib.suppress(OSError),
            urllib.request.urlopen(f"http://127.0.0.1:{port}/health"),
        ):
            return
        time.sleep(0.2)
    raise RuntimeError(f"{child.args} ended with status {child.returncode}")


def events(port, path, body):
    """The JSON of each server-sent event."""
    url, headers = f"http://127.0.0.1:{port}{path}", {"content-type": "application/json"}
    with urllib.request.urlopen(
        urllib.request.Request(url, json.dumps(body).encode(), headers)
    ) as lines:
        for line in lines:
            if line.startswith(b"data: {"):
                yield json.loads(line.removeprefix(b"data: "))


def complete(port, body):
    """Times a streamed completion, and keeps its tokens."""
    tokens = []

    def counts():
        for chunk in events(port, "/v1/completions", body):
            tokens.extend(new := chunk["choices"][0]["token_ids"])
            yield len(new)

    (timed := time_stream(counts())).response.token_ids.extend(tokens)
    return timed


class Specserve:
    def __init__(self, address, client, http_port, child):
        self.address = address
        self.client, self.child, self.http_port = client, child, http_port

    def __call__(self, prompt, **options):
        return time_request(self.client, {"token_ids": prompt, **options})

    def plain(self, prompt, **options):
        return self(prompt, gamma=0, **options)

    def over_http(self, prompt, **options):
        body = {"prompt": prompt, "stream": True, "return_token_ids": True, **options}
        return complete(self.http_port, body)


@contextlib.contextmanager
def specserve(command="up", *arguments, core=None):
    port, http_port = free_port(), free_port()
    with specserve_process(
        command, *arguments, "--port", port, "--http-port", http_port, core=core
    ) as child:
        wait_for_health(http_port, child)
        with Client(address := f"127.0.0.1:{port}") as client:
            yield Specserve(address, client, http_port, child)


@contextlib.contextmanager
def llama_server(program, target, draft, settings, slots=1, context=2048):
    """llama.cpp's, or ik_llama.cpp's."""
    with socket.create_server(("127.0.0.1", 0)) as probe:  # the latter cannot take a `free_port`
        port = probe.getsockname()[1]
    command = [program, "-m", target, "--port", port, "-t", CORES, "-np", slots]
    command += ["-c", context * slots, "-b", 2 * context, "--log-disable", *settings.split()]
    if "draft" in settings:
        command += ["-md", draft]

    def run(prompt, max_tokens, temperature, top_p=1.0, seed=0, ignore_eos=False):
        body = {"prompt": prompt, "n_predict": max_tokens, "stream": True, "ignore_eos": ignore_eos}
        body |= {"temperature": temperature, "top_p": top_p, "top_k": 0, "min_p": 0, "seed": seed}

        def counts():
            seen = 0
            for event in events(port, "/completion", body):
                total = event.get(
                    "tokens_predicted", seen + 1
                )  # ik_llama.cpp counts only at the end
                yield total - seen
                seen = total

        return time_stream(counts())

    with process(*command, quiet=True) as child:
        wait_for_health(port, child)
        yield run


@contextlib.contextmanager
def vllm(program, settings, slots=1, context=2048):
    """On the default target's own checkpoint, since its CPU build reads no GGUF."""
    port, cores = free_port(), ",".join(map(str, os.sched_getaffinity(0)))
    command = ["env", f"VLLM_CPU_OMP_THREADS_BIND={cores}", "VLLM_NO_USAGE_STATS=1"]
    command += [program, "serve", DEFAULT_TARGET, "--host", "127.0.0.1", "--port", port]
    command += ["--max-model-len", context, "--max-num-seqs", slots]
    command += ["--kv-cache-memory-bytes", 2**20 * context, *settings.split()]
    if not HAS_BF16_DOT:  # it then has no kernel for bfloat16, and never finishes warming up
        command += ["--dtype", "float32", "--max-num-batched-tokens", 512]

    def run(prompt, **options):
        body = {"prompt": prompt, "stream": True, "return_token_ids": True, **options}
        return complete(port, body)

    with process(*command, quiet=True) as child:
        wait_for_health(port, child)
        workers = psutil.Process(child.pid).children(recursive=True)
        try:
            run([1, 2, 3], max_tokens=8, ignore_eos=True)  # which compiles
            yield run
        finally:
            for worker in workers:
                worker.kill()


class _TokenCounts:
    """A streamer for `generate`. It is handed the prompt first."""

    def __init__(self):
        self.queue = SimpleQueue()

    def put(self, tokens):
        self.queue.put(tokens.numel())

    def end(self):
        self.queue.put(None)


@contextlib.contextmanager
def transformers_generate(dtype, assisted):
    import torch
    from transformers import AutoModelForCausalLM

    names = [DEFAULT_TARGET, DEFAULT_DRAFT] if assisted else [DEFAULT_TARGET]
    target, draft, *_ = *(AutoModelForCausalLM.from_pretrained(n, dtype=dtype) for n in names), None

    def run(prompt, max_tokens, temperature):
        assert temperature == 0

        def counts():
            streamer, ids = _TokenCounts(), torch.tensor([prompt])
            options = {"max_new_tokens": max_tokens, "do_sample": False, "assistant_model": draft}
            options |= {"attention_mask": torch.ones_like(ids), "streamer": streamer}
            threading.Thread(target=target.generate, args=(ids,), kwargs=options).start()
            streamer.queue.get()
            yield from iter(streamer.queue.get, None)

        return time_stream(counts())

    yield run
