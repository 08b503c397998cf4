"""vLLM with a specserve draft service, with its own draft model, and alone.

Install deploy/vllm into vLLM's environment first. Few machines have the memory for all three
servers, so the two that speculate take turns, and the plain one follows.
"""

import argparse
import contextlib
import os
from pathlib import Path

from benchmarks import systems
from benchmarks.peers import GREEDY, rates, take_turns, vllm_speculation
from benchmarks.workload import Workload
from specserve_cli.flags import DEFAULT_DRAFT

GROUPS = (
    {
        "specserve's draft": vllm_speculation(7, model="specserve_vllm.RemoteDraft"),
        "its own draft": vllm_speculation(3, method="draft_model", model=DEFAULT_DRAFT),
    },
    {"alone": ""},
)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--questions", type=Path, required=True, help="Spec-Bench's question.jsonl")
    parser.add_argument("--vllm", type=Path, required=True, help="its program")
    arguments, port, runs = parser.parse_args(), systems.free_port(), {}
    prompts = [entry for entry in Workload(arguments.questions).reporting() if len(entry[1]) < 120]
    os.environ["SPECSERVE_DRAFT_ADDRESS"] = f"127.0.0.1:{port}"
    with systems.specserve_process("draft", "--model", DEFAULT_DRAFT, "--port", port):
        for group in GROUPS:
            with contextlib.ExitStack() as stack:
                servers = {
                    n: systems.vllm(arguments.vllm, s, context=512) for n, s in group.items()
                }
                runners = {name: stack.enter_context(server) for name, server in servers.items()}
                runs |= take_turns(runners, prompts, GREEDY | {"max_tokens": 48})
            print(rates(runs), flush=True)
    for name, timed in runs.items():
        pairs = zip(timed, runs["alone"], strict=True)
        same = sum(a.response.token_ids == b.response.token_ids for a, b in pairs)
        print(f"{name}: {same} of {len(prompts)} texts are those of vLLM alone")


if __name__ == "__main__":
    main()
