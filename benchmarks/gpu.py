"""Checks and times the CUDA path, with no network: python -m benchmarks.gpu

The models have real shapes and random weights, which say nothing about acceptance.
"""

import argparse
import gc
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import torch
import transformers

from benchmarks import systems
from benchmarks.steps import time_passes
from specserve import v1
from specserve.engine.cache.sizing import open_runner
from specserve.engine.devices import open_device
from specserve.engine.loader import load
from specserve.engine.settings import ModelSettings
from specserve_cli.measure import summarise
from tests.support import tiny

CONTEXT = 512
_LLAMA3 = {"vocab_size": 128256, "num_attention_heads": 32, "num_key_value_heads": 8}
TARGET_8B = _LLAMA3 | {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32}
DRAFT_1B = _LLAMA3 | {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16}
TOY = {
    "vocab_size": 2000,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}


def save(folder, shape, device):
    with device:
        config = transformers.LlamaConfig(**shape, max_position_embeddings=4096)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder)
    tokenizer = tiny.word_tokenizer(shape["vocab_size"])
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    return model


def prompt(index):
    return [2 + (index + position * 7) % 1000 for position in range(CONTEXT)]


def transformers_rate(model):
    def seconds(count):
        ids, started = torch.tensor([prompt(0)], device=model.device), time.perf_counter()
        model.generate(
            ids, max_new_tokens=count, min_new_tokens=count, do_sample=False, pad_token_id=0
        ).tolist()
        return time.perf_counter() - started

    seconds(4)
    return 64 / (seconds(65) - seconds(1))


def draft_step_ms(folder, device):
    """The time that 8 more steps add to a call of Propose, with their sampling."""
    port = systems.free_port()
    with systems.specserve_process("draft", "--model", folder, "--port", port, "--device", device):
        stub = v1.DraftStub(
            grpc.insecure_channel(f"127.0.0.1:{port}", [("grpc.max_reconnect_backoff_ms", 500)])
        )
        times = {1: [], 9: []}
        for turn, gamma in enumerate([1, 9] * 15):
            context = v1.Context(
                session_id="s", keep=CONTEXT if turn else 0, append=[] if turn else prompt(0)
            )
            request = v1.ProposeRequest(context=context, gamma=gamma)
            times[gamma].append(stub.Propose(request, wait_for_ready=True, timeout=200).total_ms)
    return (sorted(times[9])[7] - sorted(times[1])[7]) / 8


def through_services(ours):
    options = {"max_tokens": 128, "ignore_eos": True, "temperature": 0.8}

    def run(index, **more):
        return ours(prompt(index), **options | {"seed": index, "gamma": 0} | more)

    def together(**more):
        with ThreadPoolExecutor(32) as pool:
            return list(pool.map(lambda index: run(index, **more), range(32)))

    for warm_up in (together, lambda: run(0), lambda: run(0, gamma=7)):  # graphs, and the prompts
        warm_up()
    alone, crowd = [run(index) for index in range(8)], together()
    drafted = [run(index, gamma=7) for index in range(8)]
    one, many, round_ms = summarise(alone), summarise(crowd), summarise(drafted)["round_ms"]

    def changed(runs):
        return sum(
            a.response.token_ids != b.response.token_ids for a, b in zip(alone, runs, strict=False)
        )

    return {
        "plain": one["decode_tokens_per_second"],
        "scaling": many["total_tokens_per_second"] / one["total_tokens_per_second"],
        "outside": round_ms["rpc"] + round_ms["idle"],
        "round": sum(round_ms.values()),
        "gamma": changed(drafted),
        "batch": changed(crowd),
    }


def free_memory():
    gc.collect()
    torch.cuda.empty_cache()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument(
        "--toy", action="store_true", help="tiny shapes and no tests, to try this script"
    )
    arguments = parser.parse_args()
    ops = open_device(arguments.device)
    if not arguments.toy:
        tests = [sys.executable, "-m", "pytest", "-q", "-x", "-m", "triton", "-k", "not compiles"]
        subprocess.run(tests, check=True)

    with tempfile.TemporaryDirectory() as folder:
        target, draft = f"{folder}/target", f"{folder}/draft"
        save(draft, TOY if arguments.toy else DRAFT_1B, ops.device)
        theirs = transformers_rate(save(target, TOY if arguments.toy else TARGET_8B, ops.device))
        free_memory()
        verify = time_passes(
            open_runner(load(ModelSettings(target), ops), ops, 2**29), CONTEXT, [8], 31
        )[8]
        free_memory()
        step = draft_step_ms(draft, arguments.device)
        with systems.specserve(
            "up", "--target", target, "--draft", draft, "--device", arguments.device
        ) as ours:
            served = through_services(ours)

    tokens_per_round = sum(0.7**depth for depth in range(8))
    rows = [
        ("target, verify 8 tokens", f"{verify:.2f} ms", "6.5 ms"),
        ("draft, one step", f"{step:.2f} ms", "1.2 ms"),
        ("a round outside the two models", f"{served['outside']:.2f} ms", "1.5 ms"),
        ("plain decoding over transformers", f"{served['plain'] / theirs:.1f}x", "3x"),
        ("32 requests over 1, plain", f"{served['scaling']:.1f}x", "20x"),
        ("128-token texts changed by gamma", f"{served['gamma']} of 8", ""),
        ("128-token texts changed by a batch", f"{served['batch']} of 8", ""),
        (
            "projection: gamma 7, acceptance 0.7",
            f"{1000 * tokens_per_round / served['round']:.0f} tokens/s",
            "",
        ),
    ]
    name = torch.cuda.get_device_name(ops.device) if ops.device.type == "cuda" else "CPU"
    for row in [(f"{name}{', toy shapes' * arguments.toy}", "measured", "H100 goal"), *rows]:
        print("{:40} {:>16} {:>10}".format(*row))


if __name__ == "__main__":
    main()
