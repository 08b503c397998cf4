"""Times the families that have no trained model small enough, with random weights.

Each shape has a real model's widths and experts, with fewer layers and a smaller vocabulary.
"""

import argparse
import contextlib
import json
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numba
import numpy as np
import torch
import transformers

from benchmarks import systems
from benchmarks.steps import time_passes
from benchmarks.workload import Workload, tokenizer
from specserve.engine.devices import open_device
from specserve_cli.flags import DEFAULT_DRAFT
from tests.support.engine import open_runner

_FOUR = {"num_hidden_layers": 4}
_SLIDING = {"layer_types": (["sliding_attention"] * 4 + ["full_attention"]) * 3}
SHAPES = {
    # Qwen3-30B-A3B
    "qwen3_moe": {"hidden_size": 2048, "num_attention_heads": 32, "num_key_value_heads": 4}
    | {"head_dim": 128, "num_experts": 128, "moe_intermediate_size": 768, "norm_topk_prob": True}
    | _FOUR,
    "mixtral": {"num_hidden_layers": 2},  # 8x7B
    "gpt_oss": {"num_local_experts": 32, "num_hidden_layers": 2},  # 20b
    # E2B
    "gemma4_text": {"hidden_size": 1536, "intermediate_size": 6144, "num_key_value_heads": 1}
    | {"num_hidden_layers": 15, "num_kv_shared_layers": 10, "use_double_wide_mlp": True}
    | {"vocab_size_per_layer_input": 49152, "final_logit_softcapping": 30.0}
    | _SLIDING,
    # 4B
    "qwen3_5_text": {"hidden_size": 2560, "intermediate_size": 9216, "num_hidden_layers": 8},
    "qwen3_5_moe_text": {"num_experts": 128, **_FOUR},  # 35B-A3B, with half its experts
}


def save(kind, folder, device="cpu", **changes):
    settings = {"vocab_size": 49152, "max_position_embeddings": 8192} | SHAPES[kind] | changes
    config = transformers.AutoConfig.for_model(kind, **settings)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.to_empty(device=device).tie_weights()
    noise = torch.randn(2**24 + 1, device=device) * 0.02  # drawing billions would take minutes
    for name, weight in model.state_dict().items():
        for part in weight.view(-1).split(len(noise)):
            part.copy_(noise[: len(part)] + (weight.dim() == 1))
        if "embed" in name and not config.tie_word_embeddings:
            weight *= 50  # or all tokens would choose the same experts
    model.save_pretrained(folder)


def active_weights(folder):
    """That one row is multiplied by."""
    config = transformers.AutoConfig.from_pretrained(folder)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    choices = getattr(config, "num_experts_per_tok", 0)
    return sum(
        weight.numel() * (choices / len(weight) if ".experts." in name else 1)
        for name, weight in model.named_parameters(remove_duplicate=False)
        if "embed_tokens" not in name
    )


@numba.njit(nogil=True)
def _read(words):
    """Four streams at once, which is as fast as these cores can read."""
    total, quarter = 0, len(words) // 4
    for i in range(quarter):
        total ^= words[i] ^ words[i + quarter] ^ words[i + 2 * quarter] ^ words[i + 3 * quarter]
    return total


def beside_memory(folder):
    runner, parts = (
        open_runner(folder, open_device("cpu"), None),
        np.ones((systems.CORES, 2**26), np.int64),
    )
    size, ratios, passes = 2 * active_weights(folder), [], []
    with ThreadPoolExecutor(systems.CORES) as threads:
        for _ in range(8):
            started = time.perf_counter()
            list(threads.map(_read, parts))
            reading_ms = (time.perf_counter() - started) * 1000 * size / parts.nbytes
            passes.append(time_passes(runner, 30, [1, 2, 4, 8], 3))
            ratios.append(passes[-1][1] / reading_ms)
    ms = {rows: round(statistics.median(each[rows] for each in passes), 1) for rows in passes[0]}
    return {
        "active GB": size / 1e9,
        "ms by rows": ms,
        "over reading": statistics.median(ratios[1:]),
    }


def beside_peers(arguments):
    target = arguments.target
    with contextlib.ExitStack() as stack:
        ours = stack.enter_context(systems.specserve("up", "--target", target, "--draft", "none"))
        runners = {"plain": ours}
        for name, program, settings in (
            ("llama.cpp", arguments.llama_cpp, ""),
            ("ik_llama.cpp", arguments.ik_llama_cpp, "-rtr"),
        ):
            server = systems.llama_server(program, arguments.gguf or target, None, settings)
            runners[name] = stack.enter_context(server)
        return _in_turns(runners, arguments, temperature=0)


def beside_plain(arguments):
    """Sampled, or the text would loop, and be easy to draft."""
    with systems.specserve("up", "--target", arguments.target, "--draft", arguments.draft) as ours:
        return _in_turns({"plain": ours.plain, "speculating": ours}, arguments, temperature=1)


def _in_turns(runners, arguments, **options):
    """For each: decode tokens a second, the quartiles of that over plain's, and the first token."""
    runs = {name: [] for name in runners}
    for turn, prompt in enumerate(Workload(arguments.questions).short(arguments.turns + 1)):
        for name, run in sorted(runners.items(), reverse=turn % 2):
            timed = run(prompt, max_tokens=48, ignore_eos=True, seed=turn, **options)
            runs[name].append(
                (timed.decoded / (timed.ended - timed.first), timed.first - timed.started)
            )
    runs = {name: np.array(own[1:]).T for name, own in runs.items()}
    return {
        name: {
            "tokens/s": round(np.median(rates), 1),
            "over plain": np.percentile(rates / runs["plain"][0], [25, 50, 75]).round(2).tolist(),
            "first token ms": round(np.median(firsts) * 1000),
        }
        for name, (rates, firsts) in runs.items()
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=["save", "passes", "peers", "speculation"])
    parser.add_argument("target")
    parser.add_argument("--shape", choices=SHAPES, help="to save")
    parser.add_argument("--questions", type=Path, help="Spec-Bench's")
    parser.add_argument("--gguf", help="the target as the peers read it")
    parser.add_argument("--llama-cpp")
    parser.add_argument("--ik-llama-cpp")
    parser.add_argument("--draft", default=DEFAULT_DRAFT, help="the default is of no use to them")
    parser.add_argument("--turns", type=int, default=12)
    arguments = parser.parse_args()
    if arguments.action == "save":
        save(arguments.shape, arguments.target)
        tokenizer().save_pretrained(arguments.target)
    elif arguments.action == "passes":
        print(json.dumps(beside_memory(arguments.target)))
    else:
        print(
            json.dumps((beside_peers if arguments.action == "peers" else beside_plain)(arguments))
        )


if __name__ == "__main__":
    main()
