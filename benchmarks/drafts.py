"""Several drafts for one target on Spec-Bench, as multiples of plain speed. They take turns."""

import argparse
import contextlib
import json
import secrets
from pathlib import Path

from benchmarks import systems
from benchmarks.peers import RATE
from benchmarks.workload import Workload
from specserve_cli.flags import DEFAULT_DRAFT, DEFAULT_TARGET
from specserve_cli.measure import summarise, time_request
from tests.support.processes import wait_for_replicas

_PLAIN_TOKENS = 16  # its speed does not depend on the text


@contextlib.contextmanager
def with_draft(target, model, *flags):
    """A new draft and orchestrator, for the target at that address."""
    port = systems.free_port()
    addresses = ("--targets", target, "--drafts", f"127.0.0.1:{port}")
    with (
        systems.specserve_process("draft", "--model", model, "--port", port, *flags),
        systems.specserve("orchestrator", *addresses) as ours,
    ):
        wait_for_replicas(ours.address, targets=1, drafts=1)
        yield ours


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--questions", type=Path, required=True, help="Spec-Bench's question.jsonl")
    parser.add_argument("--target", default=DEFAULT_TARGET)
    parser.add_argument("--drafts", nargs="+", default=[DEFAULT_DRAFT, "lookup"])
    parser.add_argument("--options", type=json.loads, default={"temperature": 0}, help="as JSON")
    parser.add_argument("--per-category", type=int, default=1)
    parser.add_argument("--longest", type=int, default=10**6, help="characters of a question")
    parser.add_argument("--forgetful", action="store_true", help="the first again, with no memory")
    arguments, port = parser.parse_args(), systems.free_port()
    questions = Workload(arguments.questions).texts(arguments.per_category)
    with contextlib.ExitStack() as stack:
        target = ("target", "--model", arguments.target, "--port", port)
        stack.enter_context(systems.specserve_process(*target))
        given, runners = (f"127.0.0.1:{port}", "--target", arguments.target), {}
        for draft in [*arguments.drafts, *["forgetful"] * arguments.forgetful]:
            model = arguments.drafts[0] if draft == "forgetful" else draft
            runners[draft] = stack.enter_context(with_draft(given[0], model, *given[1:])).client
        runs, plain = {name: [] for name in runners}, []
        for text in (text for text in questions if len(text) <= arguments.longest):
            request = {"messages": [{"role": "user", "content": text}], "max_tokens": 128}
            request |= arguments.options
            for name, client in runners.items():
                salt = secrets.token_hex(8) if name == "forgetful" else None
                runs[name].append(time_request(client, request | {"cache_salt": salt}))
            first = runners[arguments.drafts[0]]
            plain.append(time_request(first, request | {"gamma": 0, "max_tokens": _PLAIN_TOKENS}))
    print(f"plain: {summarise(plain)[RATE]:.1f} tokens/s, {len(plain)} questions")
    for name, timed in runs.items():
        found = summarise(timed)
        shown = {key: found.get(key) for key in ("tokens_per_round", "acceptance_rate", "round_ms")}
        print(f"{name}: {found[RATE] / summarise(plain)[RATE]:.2f}", json.dumps(shown))


if __name__ == "__main__":
    main()
