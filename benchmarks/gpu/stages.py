"""One timing of the GPU check. The models have real shapes and random weights.

So the figures say nothing about acceptance.
"""

import gc
import importlib.metadata
import json
import platform
import statistics
import sys
import time
from pathlib import Path

import grpc
import torch
import transformers

from benchmarks import families, systems
from benchmarks.gpu.serving import CONTEXT, on_two_ranks, prompt, through_services, with_heads
from benchmarks.steps import time_passes
from specserve import v1
from specserve.engine.devices import open_device
from tests.support import tiny
from tests.support.engine import open_runner

_LLAMA3 = {"vocab_size": 128256, "num_attention_heads": 32, "num_key_value_heads": 8}
TARGET_8B = _LLAMA3 | {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32}
DRAFT_1B = _LLAMA3 | {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16}
TOY = {"vocab_size": 2000, "hidden_size": 128, "intermediate_size": 256}
TOY |= {"num_hidden_layers": 8, "num_attention_heads": 4}


def save_models(folder, device, is_toy):
    versions = {n: importlib.metadata.version(n) for n in ("torch", "triton", "transformers")}
    yield {"versions": versions | {"python": platform.python_version()}}
    device = open_device(device).device
    yield {"device": torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"}
    for name, real in (("draft", DRAFT_1B), ("target", TARGET_8B)):
        shape = TOY if is_toy else real
        config = transformers.LlamaConfig(**shape, max_position_embeddings=4096)
        with device:
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        model.save_pretrained(folder / name)
        words = tiny.word_tokenizer(shape["vocab_size"])
        transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder / name)


def verify(folder, device, _):
    ops = open_device(device)
    runner = open_runner(folder / "target", ops, 2**29)
    if ops.device.type == "cuda":
        gc.collect()
        torch.cuda.empty_cache()
        stranded = torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
        yield {"stranded_after_loading_gb": stranded / 2**30}
    for rows, milliseconds in time_passes(runner, CONTEXT, [8, 64], 31).items():
        yield {f"verify_{rows}_rows_ms": milliseconds}


def quantised(folder, device, _):
    for kind in ("int4", "int8"):
        runner = open_runner(folder / "target", open_device(device), 2**29, quantization=kind)
        for rows, milliseconds in time_passes(runner, CONTEXT, [8, 64], 31).items():
            yield {f"verify_{rows}_rows_{kind}_ms": milliseconds}


def other_families(folder, device, is_toy):
    """Four layers of Qwen3-30B-A3B, and of Qwen3.5-35B-A3B with half its experts."""
    ops = open_device(device)
    for name, kind, toy in (
        ("experts", "qwen3_moe", "qwen3_moe"),
        ("hybrid", "qwen3_5_moe_text", "qwen3_5_moe"),
    ):
        changes = tiny.FAMILIES[toy][1] | {"max_position_embeddings": 4096} if is_toy else {}
        families.save(kind, folder / name, ops.device, **changes)
        words = transformers.PreTrainedTokenizerFast(tokenizer_object=tiny.word_tokenizer(1000))
        words.save_pretrained(folder / name)
        runner = open_runner(folder / name, ops, 2**29)
        for rows, milliseconds in time_passes(runner, CONTEXT, [1, 8, 64], 31).items():
            yield {f"{name}_{rows}_rows_ms": milliseconds}


def draft_step(folder, device, _):
    """The time that 8 more steps add to a call of Propose, with their sampling."""
    port = systems.free_port()
    command = ("draft", "--model", folder / "draft", "--port", port, "--device", device)
    options = [("grpc.max_reconnect_backoff_ms", 500)]
    with (
        systems.specserve_process(*command) as child,
        grpc.insecure_channel(f"127.0.0.1:{port}", options) as channel,
    ):
        ready = grpc.channel_ready_future(channel)
        while not ready.done():
            if child.poll() is not None:
                raise RuntimeError(f"the draft ended with status {child.returncode}")
            time.sleep(0.2)
        stub, times = v1.DraftStub(channel), {1: [], 9: []}
        for turn, gamma in enumerate([1, 9] * 15):
            context = v1.Context(
                session_id="s", keep=CONTEXT if turn else 0, append=[] if turn else prompt(0)
            )
            request = v1.ProposeRequest(context=context, gamma=gamma)
            times[gamma].append(stub.Propose(request, wait_for_ready=True, timeout=60).total_ms)
    yield {"draft_step_ms": (statistics.median(times[9]) - statistics.median(times[1])) / 8}


def transformers_rate(folder, device, _):
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder / "target", dtype=torch.bfloat16, device_map=device, use_kernels=False
    )

    def seconds(count):
        ids, started = torch.tensor([prompt(0)], device=model.device), time.perf_counter()
        model.generate(
            ids, max_new_tokens=count, min_new_tokens=count, do_sample=False, pad_token_id=0
        ).tolist()
        return time.perf_counter() - started

    seconds(4)
    yield {"transformers_tokens_per_second": 64 / (seconds(65) - seconds(1))}


def main():
    stage, folder, device, size = sys.argv[1:]
    timings = {"models": save_models, "verify": verify, "draft": draft_step}
    timings |= {
        "services": through_services,
        "transformers": transformers_rate,
        "heads": with_heads,
    }
    timings |= {"quantised": quantised, "families": other_families, "ranks": on_two_ranks}
    with open(f"{folder}/{stage}.jsonl", "a") as findings:
        for finding in timings[stage](Path(folder), device, size == "toy"):
            print(json.dumps(finding), file=findings, flush=True)


if __name__ == "__main__":
    main()
