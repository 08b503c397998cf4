"""The GPU check's timings through all three services."""

import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

from benchmarks import systems
from specserve.client import Client
from specserve_cli.measure import summarise, time_request

CONTEXT = 512
_STREAMS = 64
_CLIENTS = 4  # processes: one could not read as fast as a GPU writes


def prompt(index):
    return [2 + (index + position * 7) % 1000 for position in range(CONTEXT)]


def through_services(folder, device, _):
    pair = ("--target", folder / "target", "--draft", folder / "draft", "--device", device)
    started = time.perf_counter()
    with systems.specserve("up", *pair) as ours:
        yield {"seconds_until_ready": time.perf_counter() - started}
        cold, crowd = _crowds(ours.address)
        yield {
            "plain_tokens_per_second_64_streams": summarise(crowd)["total_tokens_per_second"],
            "the_same_with_prompts_not_cached": summarise(cold)["total_tokens_per_second"],
        }

        alone = [_stream(ours.client, index) for index in range(4)]
        yield {
            "plain_tokens_per_second_1_stream": summarise(alone)["decode_tokens_per_second"],
            "texts_of_4_changed_by_a_batch": _changed(alone, crowd),
        }

        drafted = [_stream(ours.client, index, gamma=7) for index in range(4)]
        yield {"texts_of_4_changed_by_gamma": _changed(alone, drafted)}
        yield {"round_ms_at_gamma_7": summarise(drafted)["round_ms"]}


def with_heads(folder, device, _):
    """A round over a plain step. The gammas are about what trained heads are worth."""
    import torch  # which the clients' processes can do without

    from benchmarks.drafts import with_draft
    from tests.support.heads import RandomHead

    target, port = str(folder / "target"), systems.free_port()
    with systems.specserve_process("target", "--model", target, "--device", device, "--port", port):
        for kind, gamma, options in (
            ("eagle3", 3, {}),
            ("dflash", 15, {"depth": 5, "block_size": 16}),
        ):
            head = RandomHead(folder / kind, target, kind, dtype=torch.bfloat16, **options)
            flags = ("--target", target, "--device", device)
            with with_draft(f"127.0.0.1:{port}", head.folder, *flags) as ours:
                rounds = [summarise([_stream(ours.client, 0, g)])["round_ms"] for g in (gamma, 0)]
            yield {f"{kind}_round_ms": rounds[0]}
            yield {f"{kind}_round_over_plain": sum(rounds[0].values()) / sum(rounds[1].values())}


def on_two_ranks(folder, device, _):
    import torch

    if device != "cpu" and torch.cuda.device_count() < 2:
        yield {"plain_tokens_per_second_2_ranks": "needs two GPUs"}
        return
    target = ("--target", folder / "target", "--device", device.partition(":")[0])
    with systems.specserve("up", *target, "--draft", "none", "--tensor-parallel-size", 2) as ours:
        alone = [_stream(ours.client, index) for index in range(4)]
        yield {"plain_tokens_per_second_2_ranks": summarise(alone)["decode_tokens_per_second"]}


def _stream(client, index, gamma=0):
    request = {"token_ids": prompt(index), "max_tokens": 256, "ignore_eos": True}
    return time_request(client, request | {"temperature": 0.8, "seed": index, "gamma": gamma})


def _crowds(address):
    """Two runs of all the streams at once. The second finds its prompts in the cache."""
    context, share = multiprocessing.get_context("spawn"), _STREAMS // _CLIENTS
    with context.Manager() as manager, ProcessPoolExecutor(_CLIENTS, context) as pool:
        barrier = manager.Barrier(_CLIENTS, timeout=60)
        shares = [range(start, start + share) for start in range(0, _STREAMS, share)]
        parts = [pool.submit(_client, address, indices, barrier) for indices in shares]
        return [[run for part in parts for run in part.result()[turn]] for turn in range(2)]


def _client(address, indices, barrier):
    turns = []
    with Client(address) as client, ThreadPoolExecutor(len(indices)) as threads:
        for _ in range(2):
            barrier.wait()
            turns.append(list(threads.map(lambda index: _stream(client, index), indices)))
    return turns


def _changed(runs, others):
    pairs = zip(runs, others, strict=False)
    return sum(a.response.token_ids != b.response.token_ids for a, b in pairs)
