"""specserve against itself: in hard cases, over a slow network, and by interface."""

import argparse
import contextlib
import functools
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks import systems
from benchmarks.drafts import with_draft
from benchmarks.peers import GREEDY, RATE, TOTAL, at_once, rates, take_turns
from benchmarks.workload import Workload, chat, tokenizer
from specserve_cli.flags import DEFAULT_DRAFT, DEFAULT_TARGET
from specserve_cli.measure import summarise
from tests.support.processes import wait_for_replicas

FULL_LENGTH = GREEDY | {"ignore_eos": True}
SCHEMA = {
    "type": "object",
    "properties": {
        "answer": {"type": "string"},
        "steps": {"type": "array", "items": {"type": "string"}, "minItems": 3},
    },
    "required": ["answer", "steps"],
}


def paired(ours, others):
    """Rates of runs that took turns. The median ignores pairs that a change of speed split."""
    ratios = [a / b for a, b in zip(ours, others, strict=True)]
    return {
        "mean rates": [statistics.harmonic_mean(ours), statistics.harmonic_mean(others)],
        "quartiles of the ratio": statistics.quantiles(ratios, method="inclusive"),
    }


def useless_draft(workload):
    """The default draft's shape, with random weights."""
    with tempfile.TemporaryDirectory() as folder:
        config = AutoConfig.from_pretrained(DEFAULT_DRAFT)
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
        tokenizer().save_pretrained(folder)
        options = FULL_LENGTH | {"temperature": 1, "seed": 1, "max_tokens": 64}
        with systems.specserve("up", "--draft", folder) as ours:
            runners = {"default": ours, "plain": ours.plain}
            runs = take_turns(runners, enumerate(workload.short(48)), options)
    return paired(*([summarise([run])[RATE] for run in timed] for timed in runs.values()))


def many_clients(workload, target=DEFAULT_TARGET, bursts=(8, 16, 32)):
    """Total tokens per second of a burst, at its worst: only the target knows the prompts."""
    results, options, port = {}, FULL_LENGTH | {"max_tokens": 64}, systems.free_port()
    with (
        systems.specserve_process("target", "--model", target, "--port", port),
        systems.specserve("orchestrator", "--targets", f"127.0.0.1:{port}") as plain,
    ):
        for clients in bursts:
            prompts, totals = workload.short(clients), {"default": [], "plain": []}
            at_once(plain, prompts, clients, options)
            for turn in range(7):
                with with_draft(f"127.0.0.1:{port}", DEFAULT_DRAFT) as ours:
                    runners = [("default", ours), ("plain", plain)]
                    for name, run in runners if turn % 2 else reversed(runners):
                        totals[name].append(at_once(run, prompts, clients, options)[TOTAL])
            results[clients] = paired(*totals.values())
            print(f"{clients} clients:", json.dumps(results[clients]), flush=True)
    return results


def long_context(workload):
    with systems.specserve() as ours:
        runners, prompt = {"default": ours, "plain": ours.plain}, chat(workload.document(0, 4000))
        return rates(take_turns(runners, [("summary", prompt)], FULL_LENGTH))


def slow_network(workload):
    """Draft and target on a core each, with a delay on the way to the draft."""
    with contextlib.ExitStack() as stack:
        target, draft, runners = systems.free_port(), systems.free_port(), {}
        stack.enter_context(
            systems.specserve_process("target", "--model", DEFAULT_TARGET, "--port", target, core=0)
        )
        stack.enter_context(
            systems.specserve_process("draft", "--model", DEFAULT_DRAFT, "--port", draft, core=1)
        )
        for delay in (0, 20):
            proxy = systems.free_port()
            stack.enter_context(
                systems.process(
                    sys.executable, "-m", "benchmarks.delay", proxy, draft, delay, core=1
                )
            )
            addresses = ("--targets", f"127.0.0.1:{target}", "--drafts", f"127.0.0.1:{proxy}")
            ours = stack.enter_context(systems.specserve("orchestrator", *addresses, core=1))
            runners[f"{delay} ms"] = functools.partial(
                ours, cache_salt=str(delay)
            )  # one memory each
            wait_for_replicas(ours.address, targets=1, drafts=1)
        prompts = [entry for entry in workload.reporting() if len(entry[1]) < 200]
        return {
            name: summarise(runs) for name, runs in take_turns(runners, prompts, GREEDY).items()
        }


def interfaces(workload):
    with systems.specserve() as ours:
        prompts = list(enumerate(workload.short(36)))
        runners = {"gRPC": ours, "HTTP": ours.over_http}  # neither may recall the other's answer
        runners = {name: functools.partial(run, cache_salt=name) for name, run in runners.items()}
        runs = take_turns(runners, prompts, GREEDY | {"max_tokens": 48})

        # At a fixed gamma, so that both kinds of round do the same work in the models.
        runners = {"free": ours, "schema": lambda *a, **k: ours(*a, **k, json_schema=SCHEMA)}
        rounds = take_turns(runners, prompts[::9], GREEDY | {"gamma": 5})
        round_ms = {
            name: sum(summarise(timed)["round_ms"].values()) for name, timed in rounds.items()
        }
        return {"tokens per second": rates(runs), "round ms": round_ms}


def start_and_memory(workload):
    started = time.perf_counter()
    command = [sys.executable, "-m", "specserve_cli", "generate", "Hello", "--max-tokens", "1"]
    subprocess.run(command, check=True, capture_output=True)
    seconds = time.perf_counter() - started
    with systems.specserve() as ours:
        ours(workload.short(1)[0], **GREEDY)
        target = next(
            c for c in psutil.Process(ours.child.pid).children() if "target" in c.cmdline()
        )
        status = Path(f"/proc/{target.pid}/status").read_text().split()
        peak_kb = int(status[status.index("VmHWM:") + 1])
    return {"command to first token, s": seconds, "target's peak memory, GB": peak_kb * 1024 / 1e9}


def two_targets(workload):
    """Total tokens per second of one or two targets, each with a core and 24 clients."""
    ports, totals = [systems.free_port(), systems.free_port()], {}
    with contextlib.ExitStack() as stack:
        for core, port in enumerate(ports):
            flags = ("--model", DEFAULT_TARGET, "--port", port, "--cache-gb", 1)
            stack.enter_context(systems.specserve_process("target", *flags, core=core))
        for count in (1, 2):
            addresses = ",".join(f"127.0.0.1:{port}" for port in ports[:count])
            with systems.specserve("orchestrator", "--targets", addresses) as ours:
                wait_for_replicas(ours.address, targets=count, drafts=0)
                prompts = workload.short(24) * count
                unseen = [[1000 * count + i, *prompt] for i, prompt in enumerate(prompts)]
                options = FULL_LENGTH | {"max_tokens": 48}
                totals[count] = at_once(ours, unseen, len(unseen), options)[TOTAL]
    return totals


def main():
    scenarios = (
        useless_draft,
        many_clients,
        long_context,
        slow_network,
        interfaces,
        start_and_memory,
        two_targets,
    )
    by_name = {scenario.__name__: scenario for scenario in scenarios}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--questions", type=Path, required=True, help="Spec-Bench's question.jsonl")
    parser.add_argument("--only", nargs="+", choices=by_name, default=list(by_name))
    parser.add_argument("--gguf", help="a quantised target for many_clients, in smaller bursts")
    arguments = parser.parse_args()
    if arguments.gguf:
        by_name["many_clients"] = lambda workload: many_clients(workload, arguments.gguf, (3, 8))
    for name in arguments.only:
        print(f"{name}:", json.dumps(by_name[name](Workload(arguments.questions))), flush=True)


if __name__ == "__main__":
    main()
