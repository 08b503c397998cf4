"""Decode tokens per second in a replayed agent loop, beside peers that draft from n-grams.

Each episode is a new conversation about the same small project: read a file, rewrite it, run the
tests, and report. The history is scripted, so every system is given the same prompts, and no prompt
comes twice. The model writes the next turn.
"""

import argparse
import contextlib
import json
from pathlib import Path

from benchmarks import systems
from benchmarks.peers import rates
from benchmarks.workload import tokenizer
from specserve_cli.flags import DEFAULT_DRAFT
from specserve_cli.measure import summarise

SYSTEM = """You are a coding agent. Call a tool like this, and write nothing else:
<tool_call>[{"name": "list_files", "arguments": {"path": "."}}]</tool_call>
Tools: list_files(path), read_file(path), run_tests(path, verbose)."""
FILES = {
    "shop/cart.py": '''class Cart:
    """The items that a customer has chosen."""

    def __init__(self, currency="EUR"):
        self.currency = currency
        self.items = {}

    def add(self, product, count=1):
        if count < 1:
            raise ValueError("count must be positive")
        self.items[product] = self.items.get(product, 0) + count

    def total(self):
        return sum(product.price * count for product, count in self.items.items())
''',
    "shop/retry.py": '''import time


def retry(action, attempts=3, pause=0.5):
    """Call action until it succeeds, and wait longer after each failure."""
    for attempt in range(attempts):
        try:
            return action()
        except ConnectionError:
            if attempt == attempts - 1:
                raise
            time.sleep(pause * 2**attempt)
''',
}
EDITS = (  # a file, a text in it, and what that becomes
    ("shop/cart.py", '"EUR"', '"USD"'),
    ("shop/retry.py", "attempts=3", "attempts=5"),
    ("shop/cart.py", "def total", "def subtotal"),
    ("shop/retry.py", "ConnectionError", "TimeoutError"),
    ("shop/cart.py", "count=1", "count=2"),
    ("shop/retry.py", "pause=0.5", "pause=2.0"),
)
PEERS = {
    "llama.cpp": [
        "--spec-type ngram-mod,ngram-simple --spec-ngram-mod-n-match 6 --spec-ngram-mod-n-min 2 "
        "--spec-ngram-mod-n-max 23 --spec-ngram-simple-size-n 3 --spec-ngram-simple-size-m 15"
    ],
    "ik_llama.cpp": [
        "-rtr --spec-type ngram-mod:n_max=15,n_min=1,ngram_size_n=4",
        "-rtr --spec-type suffix:n_max=31,n_min=1,suffix_min_match_len=3,p_min=0.3",
    ],
}


def call(name, **arguments):
    return f"<tool_call>{json.dumps([{'name': name, 'arguments': arguments}])}</tool_call>"


def episode(path, old, new):
    """The prompt of each of the agent's turns, with its kind."""
    before, after = (f"```python\n{t}```" for t in (FILES[path], FILES[path].replace(old, new)))
    tests = path.replace("shop/", "tests/test_")
    turns = (
        ("call", f"In {path}, change {old} to {new}. First read it.", call("read_file", path=path)),
        ("edit", f"{before}\nNow write the whole changed file, and nothing else.", after),
        ("call", f"Saved. Call run_tests on {tests}.", call("run_tests", path=tests, verbose=True)),
        ("report", "4 passed. Say in one sentence what you changed, and that the tests pass.", ""),
    )
    messages = [{"role": "system", "content": SYSTEM}]
    for kind, given, scripted in turns:
        messages.append({"role": "user", "content": given})
        yield (
            kind,
            tokenizer().apply_chat_template(messages, add_generation_prompt=True)["input_ids"],
        )
        messages.append({"role": "assistant", "content": scripted})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gguf", type=Path, required=True, help="the default target")
    parser.add_argument("--target", help="what specserve loads, if not --gguf")
    parser.add_argument("--llama-cpp", type=Path, help="its llama-server")
    parser.add_argument("--ik-llama-cpp", type=Path, help="its llama-server")
    parser.add_argument("--episodes", type=int, default=len(EDITS))
    arguments = parser.parse_args()
    with contextlib.ExitStack() as stack:
        pair = ("--target", arguments.target or arguments.gguf, "--draft", DEFAULT_DRAFT)
        runners = {"specserve": (ours := stack.enter_context(systems.specserve("up", *pair)))}
        for peer, program in zip(PEERS, (arguments.llama_cpp, arguments.ik_llama_cpp), strict=True):
            for settings in PEERS[peer] if program else ():
                server = systems.llama_server(program, arguments.gguf, None, settings)
                runners[f"{peer} {settings}"] = stack.enter_context(server)
        runs, kinds = {name: [] for name in (*runners, "plain")}, []
        for edit in EDITS[: arguments.episodes]:
            for kind, prompt in episode(*edit):
                for name, run in runners.items():
                    runs[name].append(run(prompt, max_tokens=200, temperature=0))
                runs["plain"].append(ours.plain(prompt, max_tokens=12, temperature=0))
                kinds.append(kind)
    print("all:", json.dumps(rates(runs), indent=1), summarise(runs["specserve"]))
    for kind in dict.fromkeys(kinds):
        own = {
            n: [r for r, k in zip(rs, kinds, strict=True) if k == kind] for n, rs in runs.items()
        }
        tokens = sum(run.tokens for run in own["specserve"])
        print(f"{kind}, {tokens} tokens:", [round(rate, 1) for rate in rates(own).values()])


if __name__ == "__main__":
    main()
