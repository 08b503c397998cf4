"""specserve beside llama.cpp, ik_llama.cpp, vLLM and transformers, timed at the client.

Each scenario starts fresh servers. They take turns, prompt by prompt, so that a slow spell of the
machine hits all alike.
"""

import argparse
import contextlib
import json
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks import systems
from benchmarks.workload import Workload, chat, tokenizer
from specserve_cli.flags import DEFAULT_DRAFT
from specserve_cli.measure import summarise
from specserve_cli.report import plot_speeds

GREEDY = {"max_tokens": 128, "temperature": 0}
SAMPLED = {"max_tokens": 128, "temperature": 0.8, "top_p": 0.9, "seed": 1}
RATE, TOTAL = "decode_tokens_per_second", "total_tokens_per_second"


def _llama_cpp(count, confidence, kinds="draft-simple"):
    return f"--spec-type {kinds} --spec-draft-n-max {count} --spec-draft-p-min {confidence}"


def _ik(count, confidence):
    return f"-rtr --spec-type draft:n_max={count},p_min={confidence}"


def vllm_speculation(count, **method):
    config = json.dumps({"num_speculative_tokens": count, **method}, separators=(",", ":"))
    return f"--speculative-config {config}"


# The settings that each peer is tried with.
PLAIN = {"llama.cpp": ["--spec-type none"], "ik_llama.cpp": ["-rtr", ""], "vLLM": [""]}
SPECULATIVE = {
    "llama.cpp": [
        _llama_cpp(3, 0) + " --spec-draft-sampling probabilistic",
        _llama_cpp(7, 0.4),
        _llama_cpp(7, 0.5, "ngram-simple,draft-simple")
        + " --spec-ngram-simple-size-n 5 --spec-ngram-simple-size-m 7",
    ],
    "ik_llama.cpp": [
        _ik(3, 0),
        _ik(7, 0.5),
        "-rtr --spec-type ngram-simple:n_max=7,ngram_size_n=3,ngram_size_m=7",
    ],
    "vLLM": [
        vllm_speculation(3, method="draft_model", model=DEFAULT_DRAFT),
        vllm_speculation(5, method="ngram", prompt_lookup_min=3, prompt_lookup_max=5),
    ],
}


def take_turns(runners, prompts, options):
    runs = {name: [] for name in runners}
    order = list(runners)
    for _, prompt in prompts:
        for name in order:
            runs[name].append(runners[name](prompt, **options))
        order.reverse()  # whoever goes first meets cold memory
    return runs


def rates(runs):
    return {name: summarise(timed)[RATE] for name, timed in runs.items()}


def at_once(run, prompts, clients, options):
    with ThreadPoolExecutor(clients) as pool:
        return summarise(list(pool.map(lambda prompt: run(prompt, **options), prompts)))


class Comparison:
    def __init__(self, arguments, results):
        self._arguments, self._results = arguments, results
        self._workload = Workload(arguments.questions)
        self._prompts = self._workload.reporting(arguments.per_category)
        programs = arguments.llama_cpp, arguments.ik_llama_cpp, arguments.vllm
        self._programs = {peer: path for peer, path in zip(PLAIN, programs, strict=True) if path}

    def sweep(self):
        """Each peer's settings on the tuning questions, as multiples of its first."""
        prompts = [entry for entry in self._workload.tuning() if len(entry[1]) < 200][::3]
        speedups = {"greedy": {}, "sampled": {}}
        for peer in self._programs:
            candidates = PLAIN[peer] + SPECULATIVE[peer]
            with contextlib.ExitStack() as stack:
                runners = {each: stack.enter_context(self._peer(peer, each)) for each in candidates}
                for kind, options in (("greedy", GREEDY), ("sampled", SAMPLED)):
                    found = rates(take_turns(runners, prompts, options | {"max_tokens": 48}))
                    speedups[kind][peer] = {k: v / found[candidates[0]] for k, v in found.items()}
        return speedups

    def greedy(self):
        return self._one_request("greedy", GREEDY)

    def sampled(self):
        return self._one_request("sampled", SAMPLED)

    def clients(self):
        """8 clients and 16 requests; prompts count in the time. The peers gain from no draft."""
        prompts, totals = self._workload.short(16), {}
        with self._systems(slots=8) as runners:
            for part in (prompts[:8], prompts[8:]):
                for name, run in runners.items():
                    totals.setdefault(name, []).append(at_once(run, part, 8, GREEDY)[TOTAL])
        return {name: statistics.harmonic_mean(each) for name, each in totals.items()}

    def long_context(self):
        prompts = [("summary", chat(self._workload.document(0, 4000)))]
        with self._systems("greedy", context=4608) as runners:
            return rates(take_turns(runners, prompts, GREEDY | {"ignore_eos": True}))

    def first_token(self):
        """Median milliseconds. The peers run with no draft, which is their fastest here."""
        answer = tokenizer().decode(self._workload.short(1)[0][-20:], skip_special_tokens=True)
        documents = [self._workload.document(index, 1000) for index in range(3)]
        order = [("short", prompt) for prompt in self._workload.short(9)]
        for text in documents:  # a peer remembers only its last prompt
            again = chat(text, answer, "Now say it in one sentence.")
            order += [("1000 tokens", chat(text)), ("second turn", again)]
        with self._systems() as runners:
            runs = take_turns(runners, order, GREEDY | {"max_tokens": 1})
        return {
            group: {
                name: statistics.median(1000 * (run.first - run.started) for run in timed)
                for name, timed in _of(group, order, runs).items()
            }
            for group in dict(order)
        }

    def transformers(self):
        prompts, result = [entry for entry in self._prompts if len(entry[1]) < 200][::3], {}
        with systems.specserve() as ours:
            for dtype, assisted in (
                ("bfloat16", False),
                ("bfloat16", True),
                ("float32", False),
                ("float32", True),
            ):
                name = f"{dtype}{' assisted' if assisted else ''}"
                with systems.transformers_generate(dtype, assisted) as theirs:
                    runs = take_turns({name: theirs}, prompts, GREEDY | {"max_tokens": 64})
                result |= rates(runs)
            result |= rates(take_turns({"specserve": ours}, prompts, GREEDY | {"max_tokens": 64}))
        return result

    def _one_request(self, kind, options):
        with self._systems(kind) as runners:
            runs = take_turns(runners, self._prompts, options)
        found = {group: rates(_of(group, self._prompts, runs)) for group, _ in self._prompts}
        return {
            "rates": rates(runs),
            "specserve": summarise(runs["specserve"]),
            "by_category": {name: {c: each[name] for c, each in found.items()} for name in runs},
        }

    @contextlib.contextmanager
    def _systems(self, kind=None, **sizes):
        """Ours at its defaults. Each peer at its best for `kind`, or in each way with no draft.

        The sweep is short, so unless that best is clear, the peer runs with no draft too.
        """
        target = self._arguments.target or self._arguments.gguf
        with contextlib.ExitStack() as stack:
            ours = systems.specserve("up", "--target", target, "--draft", DEFAULT_DRAFT)
            runners = {"specserve": stack.enter_context(ours)}
            for peer in self._programs:
                plain, speedups = PLAIN[peer], self._results["sweep"][kind or "greedy"][peer]
                best = max(speedups, key=speedups.get)
                chosen = [best, *plain[: speedups[best] < 1.3]] if kind else plain
                for settings in dict.fromkeys(chosen):
                    server = self._peer(peer, settings, **sizes)
                    runners[f"{peer} {settings}".strip()] = stack.enter_context(server)
            yield runners

    def _peer(self, name, settings, **sizes):
        if name == "vLLM":
            return systems.vllm(self._programs[name], settings, **sizes)
        files = self._arguments.gguf, self._arguments.draft_gguf
        return systems.llama_server(self._programs[name], *files, settings, **sizes)


def _of(group, prompts, runs):
    """The runs of the prompts of one group."""
    chosen = [index for index, (own, _) in enumerate(prompts) if own == group]
    return {name: [timed[index] for index in chosen] for name, timed in runs.items()}


def main():
    scenarios = ["sweep", "greedy", "sampled", "clients", "long_context", "first_token"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--questions", type=Path, required=True, help="Spec-Bench's question.jsonl")
    parser.add_argument("--llama-cpp", type=Path, help="its llama-server")
    parser.add_argument("--ik-llama-cpp", type=Path, help="its llama-server")
    parser.add_argument("--vllm", type=Path, help="its program; for the 16-bit target only")
    parser.add_argument("--gguf", type=Path, required=True, help="the default target")
    parser.add_argument("--draft-gguf", type=Path, required=True, help="the default draft")
    parser.add_argument("--target", help="what specserve loads, if not --gguf")
    parser.add_argument("--results", type=Path, required=True, help="JSON; updated as runs finish")
    parser.add_argument(
        "--only", nargs="+", choices=[*scenarios, "transformers"], default=scenarios
    )
    parser.add_argument("--per-category", type=int, default=1)
    parser.add_argument("--plot", type=Path)
    arguments = parser.parse_args()

    results = json.loads(arguments.results.read_text()) if arguments.results.exists() else {}
    comparison = Comparison(arguments, results)
    first = [] if "sweep" in {*results, *arguments.only} else ["sweep"]  # picks the peers' settings
    for name in first + arguments.only:
        started = time.monotonic()
        results[name] = getattr(comparison, name)()
        arguments.results.write_text(json.dumps(results, indent=2))
        shown = {key: value for key, value in results[name].items() if key != "by_category"}
        print(f"{name} ({time.monotonic() - started:.0f} s):", json.dumps(shown), flush=True)
    if arguments.plot:
        with arguments.plot.open("wb") as file:
            found, speeds = results["greedy"]["rates"], results["greedy"]["by_category"]
            slowest_first = sorted(found, key=found.get)
            plot_speeds({name.split()[0]: speeds[name] for name in slowest_first}, file)


if __name__ == "__main__":
    main()
